#include "ops/norm.hpp"

#include <cmath>

#include "backend/blocks.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"

namespace nybble {

void check_norm(const Operation& op, const RmsNorm& norm, int64_t cols) {
  op.check_input("norm", norm.weight);
  if (norm.weight.shape() != Shape{cols})
    fail("{}: `norm` has a weight of shape {}; give it shape [{}], as `x`", op.name, norm.weight.shape(),
         cols);
  if (!std::isfinite(norm.epsilon) || norm.epsilon < 0)
    fail("{}: `norm` has an epsilon of {}; give it a finite one of 0 or more", op.name, norm.epsilon);
}

NormalizedSum add_and_normalize(const Tensor& x, const Tensor& residual, const RmsNorm& norm,
                                const Context& context) {
  const Operation op("add_and_normalize", x.device(), context);
  op.check_input("x", x);
  op.check_input("residual", residual);
  if (residual.shape() != x.shape() || residual.dtype() != x.dtype())
    fail("{}: `residual` is {} of shape {}; give it the type and shape of `x`, {} and {}", op.name,
         name_of(residual.dtype()), residual.shape(), name_of(x.dtype()), x.shape());
  const int64_t cols = x.shape().back();
  check_norm(op, norm, cols);
  NormalizedSum result{op.empty(x.dtype(), x.shape()), op.empty(x.dtype(), x.shape())};
  if (x.numel() == 0) return result;
  const RowTensor from = op.rows(x);
  const RowTensor added = op.rows(residual);
  const RowTensor weight = op.rows(norm.weight);
  op.backend.blocks().prepare({.from = from.rows,
                               .to = {result.normalized.data(), x.dtype(), cols},
                               .tokens = x.numel() / cols,
                               .cols = cols,
                               .norm = {weight.rows, norm.epsilon},
                               .residual = added.rows,
                               .sum = {result.sum.data(), x.dtype(), cols}},
                              op.call);
  return result;
}

}  // namespace nybble
