#pragma once

// What `linear`, `grouped_linear` and `expert_block` share: their layers' checks, and the way from a multiply
// with all of its steps to what a back end can do.

#include "backend/blocks.hpp"
#include "ops/packing.hpp"

namespace nybble {

/// That `layer` is on the call's device, that its weight has `axes` axes and `cols` columns, and that its
/// bias fits. Errors call the weight `name`, and what it multiplies `input`.
void check_layer(const Operation& op, std::string_view name, const Layer& layer, size_t axes,
                 std::string_view input, int64_t cols);

/// The columns of the result. Throws if the layers do not suit the gate.
int64_t count_outputs(const Operation& op, std::span<const Layer> layers, std::optional<Gate> gate);

/// Checked layers, as back ends take them.
class DenseLayers {
 public:
  DenseLayers(const Operation& op, std::span<const Layer> layers);

  [[nodiscard]] std::span<const PackedLayer> views() const { return views_; }
  [[nodiscard]] bool have_act_order() const;
  [[nodiscard]] bool may_overlap(const Tensor& out) const;

  /// Everything in `problem` but its layers is the caller's. With `codes`, its `x` has no data.
  void multiply(FusedLinear problem, const Input* codes = nullptr) const;

 private:
  [[nodiscard]] bool try_fused(const FusedLinear& problem) const;
  /// The caller has put `x` in the order of a lone layer. Of several, each may have an order of its own.
  void multiply_each(const FusedLinear& problem, const Input& x, const QuantizedView* quantized_x,
                     Rows y) const;
  void multiply_and_finish(const FusedLinear& problem, const Input& x,
                           const QuantizedView* quantized_x) const;

  const Operation& op_;
  std::span<const Layer> layers_;
  std::vector<PackedLayer> views_;
  std::vector<Tensor> biases_;
};

/// A fresh contiguous matrix.
RowTensor new_rows(const Operation& op, DType dtype, int64_t rows, int64_t cols);

Rows rows_from(Rows rows, int64_t first_row, int64_t first_col = 0);

/// Calls `write(Rows)` to fill `out`, through a copy if its strides need one or it `overlaps` an input.
template <class Write>
void write_rows(const Operation& op, const Tensor& out, bool overlaps, Write write) {
  if (out.numel() == 0) return;
  if (const std::optional<Rows> y = as_rows(out); y && !overlaps) return write(*y);
  const Tensor y = op.empty(out.dtype(), out.shape());
  write(Rows{y.data(), y.dtype(), y.shape().back()});
  op.copy(y, out);
}

}  // namespace nybble
