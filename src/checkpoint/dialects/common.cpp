#include "checkpoint/dialects/common.hpp"

#include <algorithm>

namespace nybble::checkpoint {

std::optional<std::string> without_suffix(const std::string& name, std::string_view suffix) {
  if (!name.ends_with(suffix)) return {};
  return name.substr(0, name.size() - suffix.size());
}

bool holds_codes(const std::string& name, const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype && is_layer(name, tensor.shape());
}

const Shape& matrix_shape(const std::string& name, const Tensor& codes) {
  if (codes.shape().size() < 2 || codes.shape().size() > 3 || codes.numel() == 0) {
    Parts::refuse(name, text("has shape {}, which is not a matrix or a stack of them", codes.shape()));
  }
  return codes.shape();
}

void refuse_other_scheme(const std::string& name) {
  Parts::refuse(name, "changes what its layer computes, in a scheme that nybble cannot run");
}

Json take_json(Parts& parts, const std::string& name) {
  constexpr int64_t kMaxBytes = 4096;
  const Tensor& bytes = parts.take(name);
  if (bytes.nbytes() > kMaxBytes) Parts::refuse(name, text("has more than the limit of {} bytes", kMaxBytes));
  Json object = Json::parse(bytes.data<char>(), bytes.data<char>() + bytes.nbytes(), nullptr, false);
  if (!object.is_object()) Parts::refuse(name, "is not a JSON object");
  return object;
}

std::string lacks_format(const QuantizedTensor& weight) {
  return text("it has no {}", name_of(weight.format));
}

std::string irregularity(const QuantizedTensor& weight) {
  const int64_t block = weight.block_size.cols;
  if (block > 0 && weight.shape.back() % block != 0)
    return text("its rows must be whole blocks of {}", block);
  if (weight.scale_layout != ScaleLayout::kRowMajor) return "its scales are not swizzled";
  if (weight.global_scale && weight.global_scale->numel() > matrix_count(weight.shape)) {
    return "it has one global scale for a matrix";
  }
  return {};
}

Fp8Blocks fp8_blocks(const QuantizedTensor& weight) {
  if (weight.block_size == BlockSize{BlockSize::kWhole, BlockSize::kWhole}) return Fp8Blocks::kTensor;
  return weight.block_size == BlockSize{1, BlockSize::kWhole} ? Fp8Blocks::kRow : Fp8Blocks::kRectangle;
}

QuantizedTensor canonical(const QuantizedTensor& weight) {
  const QuantizedTensor wanted =
      outline("save", weight.format, weight.shape, weight.scales.dtype(),
              {.block_size = weight.block_size, .double_quant = weight.nested_scales.has_value()});
  QuantizedTensor result = weight;
  result.codes = view_as(weight.codes, wanted.codes.dtype(), wanted.codes.shape());
  result.scales = view_as(weight.scales, wanted.scales.dtype(), wanted.scales.shape());
  if (weight.zero_points)
    result.zero_points = view_as(*weight.zero_points, wanted.codes.dtype(), wanted.scales.shape());
  return result;
}

Tensor tensor_scale(const Tensor& scale, bool invert, const Shape& scalar) {
  const Tensor result = widened(scale);
  for (int64_t i = 0; invert && result.data() != nullptr && i < result.numel(); ++i) {
    result.data<float>()[i] = 1 / result.data<float>()[i];
  }
  return view_as(result, DType::kFloat32, result.numel() == 1 ? scalar : Shape{result.numel()});
}

void store_input_scale(const Layer& layer, const Dialect& dialect, const Shape& scalar, Tensors& tensors) {
  if (!layer.input_scale) return;
  Layer stored{.name = layer.name};
  stored.weight.global_scale_divides = layer.weight.global_scale && dialect.global_scale_divides;
  const bool invert = stored.weight.global_scale_divides != layer.weight.global_scale_divides;
  tensors[input_scale_name(stored)] = tensor_scale(*layer.input_scale, invert, scalar);
}

Json common_to_all(const Contents& contents, const Dialect& dialect, Json (*describe)(const Layer& layer)) {
  Json first = describe(contents.layers.front());
  for (const Layer& layer : contents.layers) {
    if (describe(layer) != first) {
      fail("{} holds one scheme for all layers, but {:?} is {} and {:?} is {}", dialect.name,
           contents.layers.front().name, dump(first), layer.name, dump(describe(layer)));
    }
  }
  return first;
}

}  // namespace nybble::checkpoint
