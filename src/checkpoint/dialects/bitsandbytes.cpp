// bitsandbytes' 4-bit layers: weight, whose bytes may be viewed as any type; weight.absmax; weight.quant_map;
// weight.quant_state.bitsandbytes__<format>, JSON that holds the shape; and under double quantization
// weight.nested_absmax and weight.nested_quant_map.
//
// Its 8-bit layers, LLM.int8, are only read: weight; SCB, the largest magnitude in each row; and
// weight_format.

#include <algorithm>
#include <cmath>

#include "checkpoint/dialects/integers.hpp"
#include "checkpoint/dialects/patterns.hpp"

namespace nybble::checkpoint {
namespace bitsandbytes {
namespace {

const Tensor& quant_map(Format format) {
  static const Tensor kNf4(kNf4Book.values.data(), DType::kFloat32, {16});
  static const Tensor kFp4(kFp4Book.values.data(), DType::kFloat32, {16});
  return format == Format::kNf4 ? kNf4 : kFp4;
}

std::string state_name(const std::string& layer, std::string_view format) {
  return text("{}.quant_state.bitsandbytes__{}", layer, format);
}

/// What the state describes, with no memory behind the parts other than the nested offset.
QuantizedTensor outline_of(const Json& state, const std::string& name, Format format) {
  const auto check = [&](bool valid, const char* key, std::string_view wanted) {
    if (!valid)
      Parts::refuse(name,
                    text("gives {} as its {}, which is not {}", excerpt(member(state, key)), key, wanted));
  };
  const auto shape = sizes_of(member(state, "shape"));
  check(shape && shape->size() >= 2 && shape->size() <= 3 && std::ranges::min(*shape) > 0, "shape",
        "a matrix or a stack of them");
  check(member(state, "quant_type") == name_of(format), "quant_type", name_of(format));
  check(member(state, "blocksize").is_number_integer() && member(state, "blocksize") > 0, "blocksize",
        "a length");
  const bool nested = state.contains("nested_offset") || state.contains("nested_blocksize");
  QuantizedTensor q = outline("load", format, shape.value(), DType::kFloat32,
                              {.block_size = {1, state["blocksize"].get<int64_t>()}, .double_quant = nested});
  if (nested) {
    check(member(state, "nested_blocksize") == NestedScales::kBlockSize, "nested_blocksize", "256");
    check(member(state, "nested_offset").is_number() && std::abs(state["nested_offset"].get<double>()) < 3e38,
          "nested_offset", "a float32");
    q.nested_offset = float_tensor({state["nested_offset"].get<float>()}, {});
  }
  return q;
}

Layer read_int8(Parts& parts, const std::string& name) {
  const Tensor& codes = parts.take(name);
  if (codes.dtype() != DType::kInt8 || codes.shape().size() != 2 || codes.numel() == 0) {
    Parts::refuse(name, text("is {} of shape {}, but LLM.int8 needs a matrix of int8", name_of(codes.dtype()),
                             codes.shape()));
  }
  if (const std::string order = name + "_format";
      parts.find(order) != nullptr && !all_within(parts.take(order), 0))
    Parts::refuse(order, "names one of LLM.int8's old tiled orders, and nybble reads only rows, which is 0");
  QuantizedTensor q =
      outline("load", Format::kInt8, codes.shape(), DType::kFloat32, {.block_size = {1, BlockSize::kWhole}});
  const std::string maxima = module_of(name) + ".SCB";
  q.codes = codes;
  q.scales = widened(parts.take(maxima, {nullptr, take_scales(parts, maxima).dtype(), q.scales.shape()}));
  for (int64_t row = 0; row < q.scales.numel(); ++row) q.scales.data<float>()[row] *= 1.0F / 127;
  return {.name = name, .weight = q};
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (const auto module = without_suffix(name, ".SCB"); module && parts.find(*module + ".weight") == nullptr)
    Parts::refuse(name, text("has no codes to scale: {:?} is absent", *module + ".weight"));
  const bool is_int8 = parts.find(module_of(name) + ".SCB") != nullptr ||
                       (parts.method() == kBitsandbytes.method && codes.dtype() == DType::kInt8);
  const bool is_nf4 = parts.find(state_name(name, "nf4")) != nullptr;
  const bool is_fp4 = parts.find(state_name(name, "fp4")) != nullptr;
  if (!is_nf4 && !is_fp4 && is_int8 && name.ends_with(".weight")) return read_int8(parts, name);
  if (!is_nf4 && !is_fp4) {
    const bool declared = parts.method() == kBitsandbytes.method && holds_codes(name, codes, DType::kUInt8);
    if (declared || (parts.find(name + ".absmax") != nullptr && parts.find(name + ".quant_map") != nullptr)) {
      Parts::refuse(state_name(name, "nf4"), "is absent, and only it records its layer's shape");
    }
    return {};
  }
  const Format format = is_nf4 ? Format::kNf4 : Format::kFp4;
  const Json state = take_json(parts, state_name(name, name_of(format)));
  QuantizedTensor q = outline_of(state, state_name(name, name_of(format)), format);
  if (parts.take(name).nbytes() != q.codes.nbytes()) {
    Parts::refuse(name,
                  text("has {} bytes, but its shape {} needs {}", codes.nbytes(), q.shape, q.codes.nbytes()));
  }
  q.codes = view_as(codes, DType::kUInt8, q.codes.shape());
  q.scales = parts.take(name + ".absmax", q.scales);
  if (q.nested_scales && q.code_book) {
    q.nested_scales = parts.take(name + ".nested_absmax", *q.nested_scales);
    q.code_book = parts.take(name + ".nested_quant_map", *q.code_book);
  }
  const Tensor map = widened(parts.take(name + ".quant_map", quant_map(format)));
  if (!std::equal(map.data<float>(), map.data<float>() + 16, quant_map(format).data<float>())) {
    Parts::refuse(name + ".quant_map",
                  text("is not the code book of {}, and nybble runs no other", name_of(format)));
  }
  Layer layer{.name = name, .weight = q};
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    if (member(state, "dtype") == name_of(dtype)) layer.dtype = dtype;
  }
  return layer;
}

std::string objection(const QuantizedTensor& weight) {
  if (weight.format == Format::kInt8) return "nybble reads its int8, but does not write it";
  return weight.format == Format::kNf4 || weight.format == Format::kFp4 ? "" : lacks_format(weight);
}

Tensor state_of(const Layer& layer) {
  const QuantizedTensor& q = layer.weight;
  Json state = {{"quant_type", name_of(q.format)},
                {"blocksize", q.block_size.cols},
                {"dtype", name_of(layer.dtype)},
                {"shape", q.shape}};
  size_t length = dump(state).size();
  if (q.nested_offset) {
    state.update(
        {{"nested_blocksize", NestedScales::kBlockSize}, {"nested_dtype", "float32"}, {"nested_offset", 0}});
    // The file is laid out before the offset is known, so there is room for any.
    constexpr size_t kLongestDouble = 24;
    length = dump(state).size() + kLongestDouble;
    if (q.nested_offset->data() != nullptr) state["nested_offset"] = *widened(*q.nested_offset).data<float>();
  }
  std::string json = dump(state);
  json.resize(length, ' ');
  Tensor bytes = Tensor::empty(DType::kUInt8, {std::ssize(json)});
  std::ranges::copy(json, bytes.data<char>());
  return bytes;
}

Tensors store(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  Tensors tensors = {{layer.name, view_as(q.codes, DType::kUInt8, {q.codes.numel(), 1})},
                     {layer.name + ".absmax", q.scales},
                     {layer.name + ".quant_map", quant_map(q.format)},
                     {state_name(layer.name, name_of(q.format)), state_of(layer)}};
  if (q.nested_scales && q.code_book) {
    tensors[layer.name + ".nested_absmax"] = *q.nested_scales;
    tensors[layer.name + ".nested_quant_map"] = *q.code_book;
  }
  return tensors;
}

// Each layer's own state overrides what the config says of the format.
Json configure(const Contents& contents) {
  const Layer& first = contents.layers.front();
  return {{"quant_method", kBitsandbytes.method},
          {"load_in_4bit", true},
          {"load_in_8bit", false},
          {"bnb_4bit_quant_type", name_of(first.weight.format)},
          {"bnb_4bit_use_double_quant", first.weight.nested_scales.has_value()},
          {"bnb_4bit_compute_dtype", name_of(first.dtype)},
          {"bnb_4bit_quant_storage", "uint8"},
          {"llm_int8_skip_modules", modules_to_skip(contents)}};
}

}  // namespace
}  // namespace bitsandbytes

const Dialect kBitsandbytes = {.name = "bitsandbytes",
                               .method = "bitsandbytes",
                               .holds_embeddings = true,
                               .read = bitsandbytes::read,
                               .objection = bitsandbytes::objection,
                               .store = bitsandbytes::store,
                               .configure = bitsandbytes::configure};

}  // namespace nybble::checkpoint
