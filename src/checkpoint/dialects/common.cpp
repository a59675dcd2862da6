#include "checkpoint/dialects/common.hpp"

#include <algorithm>

namespace nybble::checkpoint {
namespace {

constexpr BlockSize kWholeMatrix = {BlockSize::kWhole, BlockSize::kWhole};

bool holds_exponents(const Tensor& scales) {
  return scales.dtype() == DType::kUInt8 || scales.dtype() == DType::kFloat8E8M0;
}

const Shape& matrix_shape(const std::string& name, const Tensor& codes) {
  if (codes.shape().size() < 2 || codes.shape().size() > 3 || codes.numel() == 0) {
    Parts::refuse(name, text("has shape {}, which is not a matrix or a stack of them", codes.shape()));
  }
  return codes.shape();
}

bool has_prefix(const std::set<std::string>& names, const std::string& prefix) {
  const auto next = names.lower_bound(prefix);
  return next != names.end() && next->starts_with(prefix);
}

/// Those that the config names, then the usual ones.
std::vector<BlockSize> likely_block_sizes(const Json& quantization) {
  std::vector<BlockSize> blocks;
  const auto add = [&](const Json& value) {
    const auto sizes = sizes_of(value);
    if (sizes && sizes->size() == 2 && std::ranges::min(*sizes) > 0)
      blocks.push_back({(*sizes)[0], (*sizes)[1]});
  };
  add(member(quantization, "weight_block_size"));
  for (const Json& group : member(quantization, "config_groups")) {
    add(member(member(group, "weights"), "block_structure"));
    add(Json::array({1, member(member(group, "weights"), "group_size")}));
  }
  blocks.insert(blocks.end(), {kWholeMatrix, {1, BlockSize::kWhole}, {128, 128}});
  return blocks;
}

}  // namespace

std::optional<std::string> without_suffix(const std::string& name, std::string_view suffix) {
  if (!name.ends_with(suffix)) return {};
  return name.substr(0, name.size() - suffix.size());
}

bool holds_codes(const std::string& name, const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype && is_layer(name, tensor.shape());
}

Layer read_e2m1(Parts& parts, const std::string& layer, const std::string& codes_name,
                const std::string& global_scale_name, bool divides) {
  Shape shape = matrix_shape(codes_name, parts.take(codes_name));
  shape.back() *= 2;
  const bool mx = holds_exponents(parts.take(layer + "_scale")) && parts.find(global_scale_name) == nullptr;
  QuantizedTensor q = outline("load", mx ? Format::kMxfp4 : Format::kNvfp4, shape, DType::kFloat32, {});
  q.codes = parts.take(codes_name, q.codes);
  q.scales = parts.take(layer + "_scale", q.scales);
  if (!mx) {
    const bool single = parts.take(global_scale_name).numel() == 1;
    q.global_scale =
        parts.take(global_scale_name, {nullptr, DType::kFloat32, single ? Shape{} : leading(shape, 2)});
    q.global_scale_divides = divides;
  }
  return {.name = layer, .weight = q};
}

Layer read_e4m3(Parts& parts, const std::string& layer, const std::string& scales_name) {
  const Tensor& codes = parts.take(layer);
  const Shape& shape = matrix_shape(layer, codes);
  const Tensor& scales = parts.take(scales_name);
  QuantizedTensor q = outline("load", Format::kMxfp8, shape, DType::kFloat32, {});
  if (holds_exponents(scales) && (scales.dtype() == DType::kUInt8 || scales.numel() == q.scales.numel())) {
    q.codes = parts.take(layer, q.codes);
    q.scales = parts.take(scales_name, q.scales);
    return {.name = layer, .weight = q};
  }
  const DType dtype =
      is_floating(scales.dtype()) || holds_exponents(scales) ? scales.dtype() : DType::kFloat32;
  const auto in_blocks = [&](BlockSize block) {
    return outline("load", Format::kFp8, shape, dtype, {.block_size = block});
  };
  const std::vector<BlockSize> blocks = likely_block_sizes(parts.quantization());
  const auto fitting = std::ranges::find_if(blocks, [&](BlockSize block) {
    return same_but_for_ones(in_blocks(block).scales.shape(), scales.shape());
  });
  q = in_blocks(fitting == blocks.end() ? blocks.front() : *fitting);
  q.codes = codes;
  q.scales = parts.take(scales_name, q.scales);
  if (!is_floating(dtype)) q.scales = widened(q.scales);
  return {.name = layer, .weight = q};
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
  if (weight.block_size == kWholeMatrix) return Fp8Blocks::kTensor;
  return weight.block_size == BlockSize{1, BlockSize::kWhole} ? Fp8Blocks::kRow : Fp8Blocks::kRectangle;
}

QuantizedTensor canonical(const QuantizedTensor& weight) {
  const QuantizedTensor wanted =
      outline("save", weight.format, weight.shape, weight.scales.dtype(),
              {.block_size = weight.block_size, .double_quant = weight.nested_scales.has_value()});
  QuantizedTensor result = weight;
  result.codes = view_as(weight.codes, wanted.codes.dtype(), wanted.codes.shape());
  result.scales = view_as(weight.scales, wanted.scales.dtype(), wanted.scales.shape());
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

QuantizedModules::QuantizedModules(const Contents& contents) {
  for (const Layer& layer : contents.layers) {
    const std::string name = module_of(layer.name);
    names_.insert(name);
    reversed_.emplace(name.rbegin(), name.rend());
  }
}

bool QuantizedModules::any_starts_with(const std::string& start) const { return has_prefix(names_, start); }

bool QuantizedModules::any_ends_with(const std::string& end) const {
  return has_prefix(reversed_, {end.rbegin(), end.rend()});
}

Json modules_to_skip(const Contents& contents) {
  const QuantizedModules quantized(contents);
  Json patterns = Json::array();
  for (const std::string& module : contents.dense_modules) {
    // Unanchored, "mlp.gate" would skip "mlp.gate_proj" too.
    const bool too_wide = quantized.any_starts_with(module) || quantized.any_ends_with(module);
    patterns.push_back(too_wide ? module + "$" : module);
  }
  return patterns;
}

}  // namespace nybble::checkpoint
