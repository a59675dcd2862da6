#include "ops/nesting.hpp"

#include "ops/parts.hpp"

namespace nybble {

void nest_scales(const Operation& op, const Tensor& exact, const QuantizedView& q, ScaleRule rule) {
  if (rule == ScaleRule::kSearch)
    op.backend.zero(q.nested_offset, sizeof(float), op.call);
  else
    op.backend.choose_nested_offset(exact.data<float>(), q, op.call);
  op.backend.nest_scales(exact.data<float>(), q, op.call);
}

QuantizedTensor with_nested_scales(const Operation& op, const QuantizedTensor& plain, ScaleRule rule) {
  QuantizedTensor q = outline(op.name, plain.format, plain.shape, DType::kFloat32,
                              {.block_size = plain.block_size, .double_quant = true});
  for_each_part(q, [&](std::string_view name, Tensor& part) {
    part = name == "codes" ? plain.codes : op.empty(part.dtype(), part.shape());
  });
  nest_scales(op, plain.scales, view_of(q), rule);
  return q;
}

}  // namespace nybble
