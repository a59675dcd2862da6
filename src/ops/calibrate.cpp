#include "ops/calibrate.hpp"

#include <algorithm>
#include <ranges>

#include "backend/training.hpp"
#include "core/fail.hpp"
#include "core/views.hpp"
#include "ops/nesting.hpp"
#include "ops/parts.hpp"

namespace nybble {
namespace {

using calibration::kPanel;

void check_statistics(const Operation& op, const InputStatistics& inputs, int64_t cols) {
  const auto check = [&](std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape) {
    op.check_present(name, tensor);
    if (tensor.dtype() != dtype || tensor.shape() != shape) {
      fail("{}: `{}` is {} of shape {}; pass {} of shape {}", op.name, name, name_of(tensor.dtype()),
           tensor.shape(), name_of(dtype), shape);
    }
  };
  check("importance", inputs.importance, DType::kFloat32, {cols});
  check("order", inputs.order, DType::kInt32, {cols});
  check("feedback", inputs.feedback, DType::kFloat32, {cols, cols});
  const Tensor order = op.dense(inputs.order).to({}, op.call.context);
  std::vector<int32_t> sorted(order.data<int32_t>(), order.data<int32_t>() + cols);
  std::ranges::sort(sorted);
  if (!std::ranges::equal(sorted, std::views::iota(int64_t{0}, cols)))
    fail("{}: `order` is no permutation of {} columns; name each once", op.name, cols);
}

/// As Feedback::shares. Rows below a panel are never read.
Tensor in_panels(const Operation& op, const Tensor& feedback) {
  const int64_t cols = feedback.shape()[0];
  Tensor panels = op.empty(DType::kFloat32, {ceil_div(cols, kPanel), cols, kPanel});
  op.backend.zero(panels.data(), static_cast<size_t>(panels.nbytes()), op.call);
  for (int64_t first = 0; first < cols; first += kPanel) {
    const int64_t width = lesser<int64_t>(kPanel, cols - first);
    op.copy(narrowed(narrowed(feedback, 0, 0, first + width), 1, first, width),
            elements_of(panels, first * cols, {first + width, width}, {kPanel, 1}));
  }
  return panels;
}

}  // namespace

QuantizedTensor calibrate(const Tensor& x, const QuantizedTensor& like, const InputStatistics& inputs,
                          const Context& context) {
  const Operation op("calibrate", x.device(), context);
  op.check_input("x", x);
  if (x.shape().size() != 2 || x.numel() == 0)
    fail("{}: `x` has shape {}; pass one matrix that is not empty", op.name, x.shape());
  if (code_bits(like.format) != 4 || like.group_index)
    fail("{}: `like` is {}; use a 4-bit format, without a `group_index`", op.name, name_of(like.format));
  check_statistics(op, inputs, x.shape()[1]);

  QuantizedTensor q = quantize(x, like.format,
                               {.block_size = like.block_size,
                                .global_scale = like.global_scale,
                                .global_scale_divides = like.global_scale_divides,
                                .scale_layout = like.scale_layout,
                                .symmetric = !like.zero_points},
                               context);
  const RowTensor rows = op.rows(x);
  const Source weights{.values = rows.rows.data, .dtype = x.dtype(), .stride = rows.rows.stride};
  const Tensor importance = op.dense(inputs.importance);
  op.backend.training().search_scales({weights, view_of(q), importance.data<float>()}, op.call);
  if (like.nested_scales) q = with_nested_scales(op, q, ScaleRule::kSearch);

  const Tensor order = op.dense(inputs.order);
  const Tensor panels = in_panels(op, inputs.feedback);
  const Tensor errors = op.empty(DType::kFloat32, x.shape());
  const Tensor rounded = op.empty(DType::kFloat32, x.shape());
  op.backend.training().round_with_feedback({.x = weights,
                                             .q = view_of(q),
                                             .order = order.data<int32_t>(),
                                             .shares = panels.data<calibration::Shares>(),
                                             .errors = errors.data<float>(),
                                             .rounded = rounded.data<float>()},
                                            op.call);
  op.backend.round_codes({.values = rounded.data(), .stride = x.shape()[1]}, view_of(q), op.call);
  return q;
}

}  // namespace nybble
