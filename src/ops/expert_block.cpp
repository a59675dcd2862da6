#include "core/fail.hpp"
#include "nybble/ops.hpp"
#include "ops/multiply.hpp"

namespace nybble {
namespace {

/// Of the rows that pass between the steps. More tokens go in slabs.
constexpr int64_t kMostScratchBytes = int64_t{1} << 30;
constexpr int64_t kMostChoices = 1 << 16;

void check_routing(const Operation& op, const Tensor& x, const Tensor& chosen, const Tensor& weights) {
  if (x.shape().size() != 2) fail("{}: `x` has shape {}; pass [tokens, in]", op.name, x.shape());
  op.check_present("chosen", chosen);
  if (chosen.dtype() != DType::kInt32 && chosen.dtype() != DType::kInt64)
    fail("{}: `chosen` is {}; use int32 or int64", op.name, name_of(chosen.dtype()));
  const Shape& shape = chosen.shape();
  if (shape.size() != 2 || shape[0] != x.shape()[0] || shape[1] < 1 || shape[1] > kMostChoices) {
    fail("{}: `chosen` has shape {}; pass [{}, top_k], with 1 to {} experts for each token", op.name, shape,
         x.shape()[0], kMostChoices);
  }
  op.check_input("weights", weights);
  if (weights.shape() != shape)
    fail("{}: `weights` has shape {}; give it that of `chosen`, {}", op.name, weights.shape(), shape);
}

void check_layers(const Operation& op, const Tensor& x, const Layer& up, Gate gate, const Layer& down) {
  check_layer(op, "up", up, 3, "`x`", x.shape()[1]);
  check_layer(op, "down", down, 3, "the gate's result", count_outputs(op, {&up, 1}, gate));
  const Shape& shape = down.weight.shape();
  if (up.weight.shape()[0] != shape[0] || shape[0] > kMostChoices) {
    fail("{}: `up` has {} experts and `down` has {}; give both the same number, up to {}", op.name,
         up.weight.shape()[0], shape[0], kMostChoices);
  }
  if (shape[2] == 0) fail("{}: `up` has no rows; give it some", op.name);
}

void run_sorted(const Operation& op, const ExpertBlock& block, const DenseLayers& up,
                const DenseLayers& down) {
  const Blocks& blocks = op.backend.blocks();
  const QuantizedView& shape = block.down.w.quantized;
  const int64_t visits = block.routing.visits();
  const Tensor indexes = op.empty(DType::kInt32, {2 * visits + block.routing.experts});
  auto* first = indexes.data<int32_t>();
  const SortedVisits sorted{.offsets = first + 2 * visits, .sources = first, .places = first + visits};
  blocks.sort(block.routing, sorted, op.call);
  const Groups groups{sorted.offsets};
  const RowTensor inner = new_rows(op, block.x.dtype, visits, shape.cols);
  up.multiply({.tokens = visits,
               .x = block.x,
               .sources = sorted.sources,
               .groups = groups,
               .gate = block.gate,
               .y = inner.rows,
               .activations = block.activations});
  const RowTensor outer = new_rows(op, block.x.dtype, visits, shape.rows);
  down.multiply({.tokens = visits,
                 .x = inner.rows,
                 .groups = groups,
                 .y = outer.rows,
                 .activations = block.activations});
  blocks.mix({block.routing, sorted.places, outer.rows, shape.rows, block.y}, op.call);
}

}  // namespace

Tensor expert_block(const Tensor& x, const Layer& up, const Layer& down, const Tensor& chosen,
                    const Tensor& weights, const ExpertBlockOptions& options, const Context& context) {
  const Operation op("expert_block", up.weight.device(), context);
  op.check_input("x", x);
  check_routing(op, x, chosen, weights);
  check_layers(op, x, up, options.gate, down);
  const Shape& shape = down.weight.shape();
  const int64_t tokens = x.shape()[0];
  const int64_t top_k = chosen.shape()[1];
  Tensor out = op.result(options.out, options.out_dtype, x.dtype(), {tokens, shape[1]});

  const DenseLayers first(op, {&up, 1});
  const DenseLayers second(op, {&down, 1});
  const bool overlaps = may_overlap(out, x) || may_overlap(out, chosen) || may_overlap(out, weights) ||
                        first.may_overlap(out) || second.may_overlap(out);
  write_rows(op, out, overlaps, [&](Rows y) {
    const RowTensor rows = op.rows(x);
    const Tensor indexes = op.dense(chosen);
    const Tensor factors = op.dense(weights);
    // At most: a copy of its token, float32 sums that wait for the gate, and the results of both layers.
    const int64_t visit_bytes =
        (x.shape()[1] + shape[2] + shape[1]) * size_of(x.dtype()) + up.weight.shape()[1] * 4;
    const int64_t each = ceil_div(tokens, ceil_div(tokens * top_k * visit_bytes, kMostScratchBytes));
    for (int64_t token = 0; token < tokens; token += each) {
      const Routing routing{.chosen = rows_from({indexes.data(), indexes.dtype(), top_k}, token).data,
                            .is_64_bit = indexes.dtype() == DType::kInt64,
                            .weights = rows_from({factors.data(), factors.dtype(), top_k}, token),
                            .tokens = lesser(each, tokens - token),
                            .top_k = static_cast<int>(top_k),
                            .experts = static_cast<int>(shape[0])};
      const ExpertBlock block{.up = first.views()[0],
                              .gate = options.gate,
                              .down = second.views()[0],
                              .routing = routing,
                              .x = rows_from(rows.rows, token),
                              .y = rows_from(y, token),
                              .activations = options.activations};
      if (first.have_act_order() || second.have_act_order() ||
          !op.backend.blocks().try_unsorted(block, op.call))
        run_sorted(op, block, first, second);
    }
  });
  return out;
}

}  // namespace nybble
