// GPTQ and AWQ: qweight, qzeros, scales, and g_idx. nybble has no integer formats, so this only recognizes
// them. Their codes are packed along other axes than nybble's, so a reader would set `Layer::repack`.

#include "checkpoint/dialects/common.hpp"

namespace nybble::checkpoint {
namespace gptq {
namespace {

std::optional<Layer> read(Parts& /*parts*/, const std::string& name, const Tensor& /*codes*/) {
  if (name.ends_with(".qweight"))
    Parts::refuse(name, "holds GPTQ or AWQ integers, and nybble has no integer formats");
  return {};
}

}  // namespace
}  // namespace gptq

const Dialect kGptq = {.name = "gptq", .read = gptq::read};

}  // namespace nybble::checkpoint
