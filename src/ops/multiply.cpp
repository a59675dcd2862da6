#include "ops/multiply.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace nybble {
namespace {

/// Of float32 sums that wait for a gate or a residual. More tokens go in slabs.
constexpr int64_t kMostSumBytes = int64_t{128} << 20;

int64_t rows_of(const Layer& layer) { return layer.weight.packing().view.quantized.rows; }

int64_t total_rows(std::span<const Layer> layers) {
  int64_t rows = 0;
  for (const Layer& layer : layers) rows += rows_of(layer);
  return rows;
}

/// If the layer has act-order, points `x` to a copy with its columns in that order, and returns the copy.
Tensor put_in_order(const Operation& op, const Layer& layer, int64_t tokens, Groups groups, Input& x) {
  const std::optional<Tensor>& order = layer.weight.packing().order;
  if (!order) return {};
  const std::shared_ptr<void> decoded = op.backend.decode_input(x, op.call);
  Tensor sorted = op.empty(x.values.dtype, {tokens, order->shape().back()});
  gather_values(op, x.values, *order, sorted, groups);
  x.values = {sorted.data(), sorted.dtype(), order->shape().back()};
  return sorted;
}

}  // namespace

void check_layer(const Operation& op, std::string_view name, const Layer& layer, size_t axes,
                 std::string_view input, int64_t cols) {
  const Shape& w = layer.weight.shape();
  op.check_present(name, layer.weight.packing().storage);
  if (w.size() != axes) {
    fail("{}: `{}` has shape {}; use {}", op.name, name, w,
         axes == 3 ? "linear for one matrix" : "grouped_linear for experts");
  }
  if (axes == 3 && w[0] == 0) fail("{}: `{}` has no experts; give it at least one", op.name, name);
  if (cols != w.back()) {
    fail("{}: {} has {} columns, but `{}` is {}; pass the weight as [out, in]", op.name, input, cols, name,
         fmt::join(w, " x "));
  }
  if (!layer.bias) return;
  op.check_input("bias", *layer.bias);
  if (layer.bias->shape() != leading(w, 1)) {
    fail("{}: `bias` has shape {}, but `{}` is {}; give it shape {}", op.name, layer.bias->shape(), name,
         fmt::join(w, " x "), leading(w, 1));
  }
}

int64_t count_outputs(const Operation& op, std::span<const Layer> layers, std::optional<Gate> gate) {
  const int64_t rows = total_rows(layers);
  if (!gate || !halves(*gate)) return rows;
  if (rows % 2 != 0 || layers.size() > 2 || (layers.size() == 2 && rows_of(layers[0]) != rows / 2)) {
    std::vector<int64_t> each;
    for (const Layer& layer : layers) each.push_back(rows_of(layer));
    fail("{}: the gate {} cannot halve weights of {} rows; pass one with an even number, or two of one shape",
         op.name, name_of(*gate), fmt::join(each, " and "));
  }
  return rows / 2;
}

RowTensor new_rows(const Operation& op, DType dtype, int64_t rows, int64_t cols) {
  const Tensor tensor = op.empty(dtype, {rows, cols});
  return {{tensor.data(), dtype, cols}, tensor.owner()};
}

Rows rows_from(Rows rows, int64_t first_row, int64_t first_col) {
  if (rows.data != nullptr)
    rows.data =
        static_cast<uint8_t*>(rows.data) + (first_row * rows.stride + first_col) * size_of(rows.dtype);
  return rows;
}

DenseLayers::DenseLayers(const Operation& op, std::span<const Layer> layers) : op_(op), layers_(layers) {
  for (const Layer& layer : layers) {
    PackedLayer& view = views_.emplace_back(PackedLayer{layer.weight.packing().view});
    if (!layer.bias) continue;
    const Tensor& bias = biases_.emplace_back(op.dense(*layer.bias));
    view.bias = bias.data();
    view.bias_dtype = bias.dtype();
  }
}

bool DenseLayers::have_act_order() const {
  return std::ranges::any_of(layers_,
                             [](const Layer& layer) { return layer.weight.packing().order.has_value(); });
}

bool DenseLayers::may_overlap(const Tensor& out) const {
  return std::ranges::any_of(biases_, [&](const Tensor& bias) { return nybble::may_overlap(out, bias); });
}

/// Asks the back end for all steps at once, then for all but the preparing, and last for each by itself.
void DenseLayers::multiply(FusedLinear problem, const Input* codes) const {
  problem.layers = views_;
  if (codes != nullptr) problem.activations = Activations::kExact;  // Act-order decodes them early.
  const QuantizedView* quantized_x = codes != nullptr ? codes->codes : nullptr;
  const int64_t cols = views_[0].w.quantized.cols;
  RowTensor prepared;
  if (cols > 0 && (problem.sources != nullptr || problem.norm.exists())) {
    if (!have_act_order() && try_fused(problem)) return;
    prepared = new_rows(op_, problem.x.dtype, problem.tokens, cols);
    op_.backend.blocks().prepare({problem.x, prepared.rows, problem.tokens, cols,
                                  std::exchange(problem.sources, nullptr), std::exchange(problem.norm, {})},
                                 op_.call);
    problem.x = prepared.rows;
  }
  Input x = codes != nullptr ? *codes : Input{problem.x};
  const bool is_lone = layers_.size() == 1;
  const Tensor sorted = is_lone ? put_in_order(op_, layers_[0], problem.tokens, problem.groups, x) : Tensor();
  problem.x = x.values;
  const bool finishes = problem.gate || problem.residual.data != nullptr;
  if (codes == nullptr && (is_lone ? finishes : !have_act_order()) && try_fused(problem)) return;
  if (finishes) return multiply_and_finish(problem, x, quantized_x);
  multiply_each(problem, x, quantized_x, problem.y);
}

bool DenseLayers::try_fused(const FusedLinear& problem) const {
  return op_.backend.blocks().try_fused(problem, op_.call);
}

void DenseLayers::multiply_each(const FusedLinear& problem, const Input& x, const QuantizedView* quantized_x,
                                Rows y) const {
  for (size_t i = 0; i < views_.size(); y = rows_from(y, 0, rows_of(layers_[i++]))) {
    if (rows_of(layers_[i]) == 0) continue;
    Linear one{views_[i].w, problem.tokens, x, problem.groups, {views_[i].bias, views_[i].bias_dtype, y}};
    one.activations = problem.activations;
    one.quantized_x = quantized_x;
    const Tensor sorted =
        layers_.size() > 1 ? put_in_order(op_, layers_[i], one.tokens, one.groups, one.x) : Tensor();
    op_.backend.linear(one, op_.call);
  }
}

void DenseLayers::multiply_and_finish(const FusedLinear& problem, const Input& x,
                                      const QuantizedView* quantized_x) const {
  const int64_t rows = total_rows(layers_);
  const Pairing pairing = pairing_of(problem.gate, layers_.size());
  const bool is_indivisible = problem.groups.exist() || x.codes != nullptr || x.scale.data != nullptr;
  const int64_t slabs = is_indivisible ? 1 : ceil_div(problem.tokens * rows * 4, kMostSumBytes);
  const int64_t each = ceil_div(problem.tokens, slabs);
  const RowTensor sums = new_rows(op_, DType::kFloat32, each, rows);
  for (int64_t first = 0; first < problem.tokens; first += each) {
    const FusedLinear slab{.tokens = lesser(each, problem.tokens - first),
                           .groups = problem.groups,
                           .activations = problem.activations};
    multiply_each(slab, {rows_from(x.values, first), x.codes, x.scale}, quantized_x, sums.rows);
    op_.backend.blocks().finish({.sums = sums.rows,
                                 .tokens = slab.tokens,
                                 .outputs = pairing == Pairing::kNone ? rows : rows / 2,
                                 .pairing = pairing,
                                 .gate = GateFormula::of(problem.gate.value_or(Gate{})),
                                 .squares = problem.gate == Gate::kRelu2,
                                 .residual = rows_from(problem.residual, first),
                                 .y = rows_from(problem.y, first)},
                                op_.call);
  }
}

}  // namespace nybble
