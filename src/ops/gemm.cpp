#include "core/fail.hpp"
#include "core/shape.hpp"
#include "nybble/ops.hpp"
#include "ops/operands.hpp"

namespace nybble {
namespace {

void check_matrix(const Operation& op, std::string_view argument, const Tensor& matrix) {
  op.check_present(argument, matrix);
  if (matrix.shape().size() != 2) fail("gemm: `{}` has shape {}; pass a matrix", argument, matrix.shape());
  if (!is_floating(matrix.dtype()) && !is_float8(matrix.dtype())) {
    fail("gemm: `{}` is {}; use float32, float16, bfloat16, or an 8-bit E4M3 or E5M2 float", argument,
         name_of(matrix.dtype()));
  }
}

/// `each` is the shape of one scale for each row, or for each column.
void check_scale(const Operation& op, std::string_view argument, const std::optional<Tensor>& scale,
                 const Shape& each) {
  if (!scale) return;
  op.check_present(argument, *scale);
  const bool fits =
      scale->numel() == 1 || scale->shape() == each || scale->shape() == Shape{each[0] * each[1]};
  if (scale->dtype() != DType::kFloat32 || !fits) {
    fail("gemm: `{}` is {} of shape {}; give float32, one number or of shape {}", argument,
         name_of(scale->dtype()), scale->shape(), each);
  }
}

DType natural_dtype(DType a, DType b) {
  if (is_float8(a)) return is_float8(b) ? DType::kBFloat16 : b;
  return is_float8(b) || a == b ? a : DType::kFloat32;
}

/// An operand, and the tensors that it points into.
struct Side {
  Tensor matrix;
  std::optional<Tensor> scale;
  Operand operand;

  /// `lines` is [lines, K].
  Side(const Operation& op, const Tensor& lines, const std::optional<Tensor>& given_scale)
      : matrix(as_rows(lines) || as_rows(transposed(lines)) ? lines : op.dense(lines)) {
    const std::optional<Rows> along_k = as_rows(matrix);
    const Rows rows = along_k ? *along_k : *as_rows(transposed(matrix));
    operand = {rows.data, rows.dtype, lines.shape()[0], along_k.has_value(), rows.stride};
    if (!given_scale) return;
    scale = op.dense(*given_scale);
    operand.scales = scale->data<float>();
    operand.scale_stride = scale->numel() > 1 ? 1 : 0;
  }

  [[nodiscard]] bool overlaps(const Tensor& out) const {
    return may_overlap(out, matrix) || (scale && may_overlap(out, *scale));
  }
};

}  // namespace

Tensor gemm(const Tensor& a, const Tensor& b, const GemmOptions& options, const Context& context) {
  const Operation op("gemm", a.device(), context);
  check_matrix(op, "a", a);
  check_matrix(op, "b", b);
  if (a.shape()[1] != b.shape()[0]) {
    fail("gemm: `a` is {} and `b` is {}; pass [M, K] and [K, N], transposing as a view if need be",
         fmt::join(a.shape(), " x "), fmt::join(b.shape(), " x "));
  }
  const Shape shape{a.shape()[0], b.shape()[1]};
  check_scale(op, "scale_a", options.scale_a, {shape[0], 1});
  check_scale(op, "scale_b", options.scale_b, {1, shape[1]});
  if (options.split_k < 0)
    fail("gemm: `split_k` is {}; give a count of parts, or 0 to let nybble choose", options.split_k);
  Tensor out = op.result(options.out, options.out_dtype, natural_dtype(a.dtype(), b.dtype()), shape);
  if (out.numel() == 0) return out;

  const Side left(op, a, options.scale_a);
  const Side right(op, transposed(b), options.scale_b);
  const Tensor c =
      as_rows(out) && !left.overlaps(out) && !right.overlaps(out) ? out : op.empty(out.dtype(), shape);
  op.backend.gemm({left.operand, right.operand, a.shape()[1], *as_rows(c), options.split_k}, op.call);
  op.copy(c, out);
  return out;
}

}  // namespace nybble
