#include "support/data.hpp"

#include <cstdlib>

namespace nybble::test {

std::string setting(const char* name, std::string_view otherwise) {
  const char* value = std::getenv(name);
  return std::string(value != nullptr ? value : otherwise);
}

Tensor tensor_of(const std::vector<float>& values, DType dtype, Shape shape) {
  Tensor tensor = Tensor::empty(dtype, std::move(shape));
  for (int64_t i = 0; i < tensor.numel(); ++i) set_value(tensor, i, values.at(i));
  return tensor;
}

Tensor bytes_of(const std::vector<uint8_t>& bytes, Shape shape) {
  Tensor tensor = Tensor::empty(DType::kUInt8, std::move(shape));
  for (int64_t i = 0; i < tensor.numel(); ++i) tensor.data<uint8_t>()[i] = bytes.at(i);
  return tensor;
}

Tensor viewed_as(const Tensor& tensor, DType dtype, Shape shape) {
  return {tensor.data(), dtype, std::move(shape), tensor.device(), {}, tensor.owner()};
}

Tensor slice(const Tensor& tensor, int64_t begin, int64_t end) {
  Shape shape = tensor.shape();
  shape[0] = end - begin;
  const uint8_t* data = tensor.data<uint8_t>() + begin * tensor.strides()[0] * size_of(tensor.dtype());
  return {data, tensor.dtype(), shape, tensor.device(), tensor.strides(), tensor.owner()};
}

}  // namespace nybble::test
