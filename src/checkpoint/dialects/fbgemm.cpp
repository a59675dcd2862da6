// FBGEMM's fp8 with a scale for each row, as transformers saves it. nybble only reads it.
//
//   a linear layer      weight [N, K], weight_scale [N, 1]
//   Llama 4's experts   <name> [E, K, N], <name>_scale [E, 1, N] or [E, N, 1]

#include "checkpoint/dialects/common.hpp"
#include "checkpoint/dialects/words.hpp"

namespace nybble::checkpoint {
namespace fbgemm {
namespace {

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (parts.method() != kFbgemm.method || !holds_codes(name, codes, DType::kFloat8E4M3)) return {};
  const bool is_stack = matrix_shape(name, parts.take(name)).size() == 3;
  const DType scale_type = parts.take(name + "_scale").dtype();
  QuantizedTensor q =
      outline("load", Format::kFp8, is_stack ? transposed(codes).shape() : codes.shape(),
              is_floating(scale_type) ? scale_type : DType::kFloat32, {.block_size = {1, BlockSize::kWhole}});
  q.scales = parts.take(name + "_scale", q.scales);
  // It caps the scales of quantized activations, and the config repeats it.
  if (const std::string cap = module_of(name) + ".input_scale_ub"; parts.find(cap) != nullptr)
    parts.take(cap);
  Layer layer{.name = name, .weight = q, .inputs = {.are_dynamic = true}};
  if (!is_stack) {
    layer.weight.codes = codes;
    return layer;
  }
  layer.stored_codes = codes;
  layer.repack = [q, codes] {
    QuantizedTensor whole = q;
    whole.codes = transposed_copy(codes);
    return whole;
  };
  return layer;
}

}  // namespace
}  // namespace fbgemm

const Dialect kFbgemm = {.name = "fbgemm_fp8", .method = "fbgemm_fp8", .read = fbgemm::read};

}  // namespace nybble::checkpoint
