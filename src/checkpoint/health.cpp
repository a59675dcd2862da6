#include "checkpoint/health.hpp"

#include <cstring>

#include "checkpoint/views.hpp"
#include "core/fail.hpp"

namespace nybble::checkpoint {
namespace {

template <class Bits>
int64_t count_with_bits_set(const Tensor& tensor, Bits mask) {
  const char* bytes = tensor.data<char>();
  int64_t count = 0;
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes + i * int64_t{sizeof(Bits)}, sizeof(Bits));
    count += (bits & mask) == mask ? 1 : 0;
  }
  return count;
}

}  // namespace

int64_t count_non_finite(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::kFloat32:
      return count_with_bits_set<uint32_t>(tensor, kInfinityBits);
    case DType::kBFloat16:
      return count_with_bits_set<uint16_t>(tensor, 0x7F80);
    case DType::kFloat16:
      return count_with_bits_set<uint16_t>(tensor, 0x7C00);
    case DType::kFloat8E4M3:
      return count_with_bits_set<uint8_t>(tensor, 0x7F);
    default:
      return count_with_bits_set<uint8_t>(tensor, E8M0::kNanCode);
  }
}

std::vector<Fault> faults_in_values(const Layer& layer) {
  std::vector<Fault> faults;
  const auto check_finite = [&](const Tensor& part, std::string_view what) {
    if (const int64_t count = count_non_finite(part); count > 0) {
      faults.push_back(
          {layer.name, text("has NaN or infinity in {} of its {} {}", count, part.numel(), what)});
    }
  };
  const auto check_positive = [&](const std::optional<Tensor>& part, std::string_view what) {
    const Tensor values = part ? widened(*part) : Tensor();
    for (int64_t i = 0; i < values.numel(); ++i) {
      const float value = values.data<float>()[i];
      if (is_finite(value) && value > 0) continue;
      faults.push_back(
          {layer.name, text("has {} as its {}, which must be finite and above zero", value, what)});
      return;
    }
  };
  const QuantizedTensor& q = layer.weight;
  const Context context;
  if (q.codes.dtype() == DType::kFloat8E4M3) check_finite(layer.stored_codes.value_or(q.codes), "codes");
  check_finite(layer.stored_scales ? *layer.stored_scales
                                   : plain_scales({"load", {}, context}, q, 0, q.scales.numel()),
               "block scales");
  check_positive(q.global_scale, "global scale");
  check_positive(layer.input_scale, "activation scale");
  return faults;
}

}  // namespace nybble::checkpoint
