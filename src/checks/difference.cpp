#include "checks/difference.hpp"

#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "checks/samples.hpp"
#include "core/fail.hpp"
#include "ops/parts.hpp"

namespace nybble::checks {
namespace {

uint64_t element_bits(const Tensor& tensor, int64_t index) {
  const int64_t size = size_of(tensor.dtype());
  uint64_t bits = 0;
  std::memcpy(&bits, tensor.data<uint8_t>() + index * size, size);
  return bits;
}

bool elements_match(const Tensor& a, const Tensor& b, int64_t index, Match match) {
  if (element_bits(a, index) == element_bits(b, index)) return true;
  if (match == Match::kBytes || !is_floating(a.dtype())) return false;
  const float x = load_float(a.data(), a.dtype(), index);
  const float y = load_float(b.data(), b.dtype(), index);
  return (std::isnan(x) && std::isnan(y)) || (match == Match::kValues && x == y);
}

std::string show(const Tensor& tensor, int64_t index) {
  std::string bits = text("{:#x}", element_bits(tensor, index));
  if (!is_floating(tensor.dtype())) return bits;
  return text("{} ({})", load_float(tensor.data(), tensor.dtype(), index), bits);
}

Shape coordinates(int64_t index, Shape shape) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t length = std::exchange(shape[axis], index % shape[axis]);
    index /= length;
  }
  return shape;
}

}  // namespace

Fault difference(const Tensor& found, const Tensor& wanted, Match match) {
  if (found.numel() != wanted.numel() || found.nbytes() != wanted.nbytes()) {
    return text("{} should be {}", describe(found), describe(wanted));
  }
  const Tensor a = found.to({});
  const Tensor b = wanted.to({});
  if (a.numel() == 0 || std::memcmp(a.data(), b.data(), a.nbytes()) == 0) return {};
  int64_t wrong = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < a.numel(); ++i) {
    if (!elements_match(a, b, i, match) && wrong++ == 0) first = i;
  }
  if (wrong == 0) return {};
  return text("{} wrong in {}; the first, at {}, is {} and should be {}", wrong, describe(a),
              coordinates(first, a.shape()), show(a, first), show(b, first));
}

Fault difference(const QuantizedTensor& found, const QuantizedTensor& wanted, Match match) {
  if (describe(found) != describe(wanted)) {
    return text("{} should be {}", describe(found), describe(wanted));
  }
  std::map<std::string_view, Tensor> parts;
  for_each_part(found, [&](std::string_view name, const Tensor& part) { parts[name] = part; });
  std::string faults;
  for_each_part(wanted, [&](std::string_view name, const Tensor& part) {
    if (const Fault fault = difference(parts[name], part, match)) faults += text("\n  {}: {}", name, *fault);
  });
  return faults.empty() ? Fault() : describe(wanted) + faults;
}

}  // namespace nybble::checks
