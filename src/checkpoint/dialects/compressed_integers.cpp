#include "checkpoint/dialects/compressed_integers.hpp"

#include <cstring>

namespace nybble::checkpoint::compressed_tensors {
namespace {

bool fits_int4(const Tensor& signed_bytes) {
  const bool fits = all_within(signed_bytes, -8, 15);
  release_pages(signed_bytes);
  return fits;
}

/// The weight's shape, which must be that of its words in all but the last axis.
Shape take_shape(Parts& parts, const std::string& name, const Tensor& words) {
  const Tensor& stored = parts.take(name);
  const bool is_narrow = stored.dtype() == DType::kInt32;
  const auto rank = std::ssize(words.shape());
  const Tensor lengths = parts.take(name, {nullptr, is_narrow ? DType::kInt32 : DType::kInt64, {rank}});
  Shape shape(words.shape().size());
  const int64_t size = size_of(lengths.dtype());
  for (int64_t axis = 0; axis < rank; ++axis)
    std::memcpy(&shape[static_cast<size_t>(axis)], lengths.data<char>() + axis * size,
                static_cast<size_t>(size));
  if (leading(shape, 1) != leading(words.shape(), 1) || shape.back() < 1 ||
      shape.back() > 32 * words.shape().back())
    Parts::refuse(name, text("says {}, but the packed weight has shape {}", shape, words.shape()));
  return shape;
}

/// Codes of one byte each have 4 bits if the config allows that and they all fit.
Format format_of_bytes(const Parts& parts, const std::string& name, const Tensor& codes) {
  if (parts.scheme_of(name, Format::kInt4).is_stated && fits_int4(codes)) return Format::kInt4;
  if (!parts.scheme_of(name, Format::kInt8).is_stated)
    Parts::refuse(name, "has codes beyond -8 to 7, but the config gives it 4 bits");
  return Format::kInt8;
}

/// `q` with its blocks, scales and order of columns.
QuantizedTensor with_scales(Parts& parts, const std::string& name, Format format, const Shape& shape) {
  const Tensor& scales = take_scales(parts, name + "_scale");
  std::optional<Tensor> order;
  if (parts.find(name + "_g_idx") != nullptr) {
    order = parts.take(name + "_g_idx", {nullptr, DType::kInt32, appended(leading(shape, 2), shape.back())});
    if (all_within(*order, -1)) order.reset();  // Its value until a quantizer sets it.
  }
  const Scheme& scheme = parts.scheme_of(name, format);
  const BlockSize block = block_size_of(
      parts, scheme, name + "_scale", shape,
      {{BlockSize::kWhole, BlockSize::kWhole}, {1, BlockSize::kWhole}, {1, 128}, {1, 64}, {1, 32}});
  check_group_size(name + "_scale", block.cols);
  QuantizedTensor q = outline("load", format, shape, scales.dtype(), {.block_size = block});
  q.scales = parts.take(name + "_scale", q.scales);
  if (order) set_group_index(q, name + "_g_idx", *order);
  if (parts.find(name + "_g_idx") == nullptr && scheme.needs_group_index && group_count(q) > 1)
    Parts::refuse(name + "_g_idx",
                  "is absent, but the config's actorder says that the columns are reordered");
  return q;
}

/// As they are stored: words, or signed bytes. Absent if the layer is symmetric.
std::optional<Tensor> take_zero_points(Parts& parts, const std::string& layer, const QuantizedTensor& q) {
  const std::string name = layer + "_zero_point";
  const Scheme& scheme = parts.scheme_of(layer, q.format);
  const Tensor* stored = parts.find(name);
  if (stored == nullptr && scheme.needs_zero_points)
    Parts::refuse(name, "is absent, but the config says that the layer is not symmetric");
  if (stored == nullptr) return {};
  const bool is_packed = stored->dtype() == DType::kInt32;
  // Older releases stored zeros for symmetric layers, in the type of whatever they had quantized.
  if (!is_packed && !scheme.needs_zero_points && all_within(parts.take(name), 0)) return {};
  if (scheme.is_stated && !scheme.may_have_zero_points)
    Parts::refuse(name, "holds zero points, but the config says that the layer is symmetric");
  if (is_packed) {
    Shape shape = q.scales.shape();
    shape[shape.size() - 2] = words_for(row_count(shape), code_bits(q.format));
    return parts.take(name, {nullptr, DType::kInt32, shape});
  }
  if (stored->dtype() != DType::kInt8) Parts::refuse(name, text("is {}, not int8", name_of(stored->dtype())));
  if (q.format == Format::kInt4 && !fits_int4(*stored))
    Parts::refuse(name, "has zero points beyond -8 to 7, but its layer has 4 bits");
  return parts.take(name, {nullptr, DType::kInt8, q.scales.shape()});
}

Tensor unpacked_zero_points(const Tensor& stored, const QuantizedTensor& q) {
  const Tensor fields =
      stored.dtype() == DType::kInt8
          ? plus(stored, middle_field(q.format))
          : transposed_copy(fields_of(transposed_copy(stored), q.format, row_count(q.scales.shape())));
  return zero_points_from_fields(fields, q.format);
}

bool has_one_scale(const QuantizedTensor& q) { return q.block_size.rows == BlockSize::kWhole; }

/// A group may not be longer than the row.
bool has_groups(const QuantizedTensor& q) {
  return q.block_size.cols != BlockSize::kWhole && q.block_size.cols <= q.shape.back();
}

}  // namespace

bool has_byte_codes(const Layer& layer) {
  const QuantizedTensor& q = layer.weight;
  const bool is_w8a8 = q.format == Format::kInt8 && !has_groups(q) && !q.zero_points;
  return layer.input_type() == Activations::kInt8 &&
         (is_w8a8 || layer.input_scale || layer.inputs.are_asymmetric);
}

bool has_integers(const Parts& parts, const std::string& parameter) {
  if (const Tensor* words = parts.find(parameter + "_packed"))
    return words->dtype() == DType::kInt32 && is_layer(parameter, words->shape());
  // Without a config, nothing would tell them from the int8 weights of other libraries.
  const Tensor* bytes = parts.find(parameter);
  return bytes != nullptr && holds_codes(parameter, *bytes, DType::kInt8) &&
         parts.method() == kCompressedTensors.method &&
         (parts.scheme_of(parameter, Format::kInt4).is_stated ||
          parts.scheme_of(parameter, Format::kInt8).is_stated);
}

Layer read_integers(Parts& parts, const std::string& parameter) {
  const bool is_packed = parts.find(parameter + "_packed") != nullptr;
  const std::string codes_name = is_packed ? parameter + "_packed" : parameter;
  const Tensor& codes = parts.take(codes_name);
  if (codes.numel() == 0) Parts::refuse(codes_name, text("has shape {}, which is empty", codes.shape()));
  const Shape shape = is_packed ? take_shape(parts, parameter + "_shape", codes) : codes.shape();
  std::set<int64_t> named;
  for (const Format each : {Format::kInt4, Format::kInt8}) {
    if (parts.scheme_of(parameter, each).is_stated) named.insert(code_bits(each));
  }
  const auto fits = [&](int64_t bits) { return words_for(shape.back(), bits) == codes.shape().back(); };
  const Format format =
      is_packed ? integer_format(codes_name, fits, named) : format_of_bytes(parts, parameter, codes);

  QuantizedTensor q = with_scales(parts, parameter, format, shape);
  const std::optional<Tensor> zero_points = take_zero_points(parts, parameter, q);
  if (zero_points) q.zero_points = Tensor(nullptr, q.codes.dtype(), q.scales.shape());
  const auto repack = [q, codes, zero_points] {
    QuantizedTensor whole = q;
    if (codes.dtype() == DType::kInt32) {
      whole.codes = codes_from_words(codes, q.format, q.shape.back());
    } else if (q.format == Format::kInt4) {
      whole.codes = codes_from_words(words_of(plus(codes, 8), q.format), q.format, q.shape.back());
    } else {
      whole.codes = codes;
    }
    if (zero_points) whole.zero_points = unpacked_zero_points(*zero_points, q);
    return whole;
  };
  const bool has_our_codes =
      is_packed ? format == Format::kInt4 && shape.back() % 8 == 0 : format == Format::kInt8;
  Layer layer{.name = parameter, .weight = q, .dtype = q.scales.dtype()};
  if (has_our_codes && !zero_points) {
    layer.weight = repack();
  } else {
    layer.repack = repack;
  }
  return layer;
}

std::string integer_objection(const QuantizedTensor& weight) {
  if (weight.group_index) return "its current releases refuse act-order; use gptq";
  return group_count(weight) == 1 ? "" : irregularity(weight);
}

Tensors store_integers(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  const bool is_packed = !has_byte_codes(layer);
  const auto shaped = [&](const Tensor& part) {
    return has_one_scale(q) ? elements_of(part, 0, {part.numel()}) : part;
  };
  Tensors tensors = {{layer.name + "_scale", shaped(q.scales)}};
  if (is_packed) {
    const Tensor shape = Tensor::empty(DType::kInt64, {std::ssize(q.shape)});
    std::ranges::copy(q.shape, shape.data<int64_t>());
    tensors[layer.name + "_shape"] = shape;
    tensors[layer.name + "_packed"] = words_from_codes(q.codes, q.format);
  } else if (q.format == Format::kInt4) {
    const Tensor fields = fields_of(words_from_codes(q.codes, q.format), q.format, q.shape.back());
    tensors[layer.name] = plus(fields, -middle_field(q.format), DType::kInt8);
  } else {
    tensors[layer.name] = q.codes;
  }
  store_input_scale(layer, kCompressedTensors, {1}, tensors);
  if (layer.input_zero_point) tensors[input_zero_point_name(layer)] = *layer.input_zero_point;
  if (q.zero_points) {
    const Tensor fields = fields_from_zero_points(*q.zero_points, q.format);
    tensors[layer.name + "_zero_point"] = is_packed && !has_one_scale(q)
                                              ? transposed_copy(words_of(transposed_copy(fields), q.format))
                                              : shaped(plus(fields, -middle_field(q.format), DType::kInt8));
  }
  return tensors;
}

Json integer_scheme(const Layer& layer) {
  const QuantizedTensor& q = layer.weight;
  Json weights = {{"type", "int"},
                  {"num_bits", code_bits(q.format)},
                  {"symmetric", !q.zero_points},
                  {"dynamic", false},
                  {"strategy", has_one_scale(q) ? "tensor"
                               : has_groups(q)  ? "group"
                                                : "channel"}};
  if (has_groups(q)) weights["group_size"] = q.block_size.cols;
  return {{"format", has_byte_codes(layer) ? "int-quantized" : "pack-quantized"},
          {"weights", weights},
          {"input_activations", input_scheme(layer)}};
}

Json input_scheme(const Layer& layer) {
  if (layer.input_type() == Activations::kExact) return {};
  const bool has_zero_point =
      layer.input_scale ? layer.input_zero_point.has_value() : layer.inputs.are_asymmetric;
  const int32_t group = layer.input_scale ? 0 : layer.inputs.group_size;
  Json inputs = {{"type", layer.input_type() == Activations::kInt8 ? "int" : "float"},
                 {"num_bits", 8},
                 {"symmetric", !has_zero_point},
                 {"dynamic", !layer.input_scale},
                 {"strategy", layer.input_scale ? "tensor"
                              : group > 0       ? "group"
                                                : "token"}};
  if (group > 0) inputs["group_size"] = group;
  if (layer.weight.format == Format::kMxfp4 && group == layer.weight.block_size.cols)
    inputs["scale_dtype"] = "torch.uint8";  // They are mxfp8.
  return inputs;
}

}  // namespace nybble::checkpoint::compressed_tensors
