// AMD's Quark, which nybble only reads. Every layer has weight and weight_scale. Global scales multiply.
//
//   fp8, mxfp4   input_scale if calibrated
//   nvfp4        weight_scale_2, and input_scale_2 if calibrated
//   int8         as in compressed-tensors' int-quantized, always with weight_zero_point
//   int4         AWQ's three tensors as weight, weight_zero_point and weight_scale, signed or not

#include "checkpoint/dialects/compressed_integers.hpp"
#include "checkpoint/dialects/quark_config.hpp"

namespace nybble::checkpoint {
namespace quark {
namespace {

std::string unsupported(const ModelFiles& files) { return unsupported_in_quark(files.quantization); }

Layer read_int4(Parts& parts, const std::string& name) {
  const Tensor& words = parts.take(name);
  const Shape shape = {8 * matrix_shape(name, words)[1], words.shape()[0]};
  const Scheme& scheme = parts.scheme_of(name, Format::kInt4);
  const Tensor& stored = take_scales(parts, name + "_scale");
  const int64_t groups = stored.numel() / shape[0];
  if (groups == 0 || shape[1] % groups != 0 || !scheme.blocks.contains({1, shape[1] / groups})) {
    Parts::refuse(name + "_scale",
                  text("has shape {}, which fits no group size in the config for a weight of shape {}",
                       stored.shape(), shape));
  }
  check_group_size(name + "_scale", shape[1] / groups);
  QuantizedTensor q =
      outline("load", Format::kInt4, shape, stored.dtype(), {.block_size = {1, shape[1] / groups}});
  const Tensor scales = parts.take(name + "_scale", {nullptr, stored.dtype(), {groups, shape[0]}});
  const auto unsigned_words = [is_signed = !scheme.has_unsigned_codes](const Tensor& awq) {
    return is_signed ? from_signed_nibbles(words_from_awq(awq)) : words_from_awq(awq);
  };
  const auto fields = [=](const Tensor& zeros) {
    return fields_of(unsigned_words(zeros), Format::kInt4, groups);
  };
  const Tensor zeros = parts.take(name + "_zero_point", {nullptr, DType::kInt32, {groups, words.shape()[1]}});
  if (!all_within(fields(zeros), middle_field(q.format)))
    q.zero_points = Tensor(nullptr, q.codes.dtype(), q.scales.shape());

  Layer layer{.name = name, .weight = q, .dtype = scales.dtype(), .stored_scales = scales};
  layer.repack = [=] {
    QuantizedTensor whole = q;
    whole.codes = codes_from_words(unsigned_words(words), q.format, shape[1]);
    whole.scales = transposed_copy(scales);
    if (q.zero_points) whole.zero_points = fields(zeros);
    return whole;
  };
  return layer;
}

Layer read_fp4(Parts& parts, const std::string& name) {
  Layer layer = read_e2m1(parts, name, name, name + "_scale_2", false);
  const std::string input_scale = input_scale_name(layer) + "_2";
  if (const Tensor* stored = parts.find(input_scale);
      layer.weight.global_scale && stored != nullptr && is_floating(stored->dtype())) {
    layer.input_scale = parts.take(input_scale);
  }
  return layer;
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (parts.method() != kQuark.method) return {};
  if (name.ends_with(".input_rotation")) refuse_other_scheme(name);
  // Quark quantizes only linear layers, and other readers would take a stack for [experts, out, in].
  if (size_of(codes.dtype()) == 1 && codes.shape().size() == 3 && is_layer(name, codes.shape()))
    Parts::refuse(name, "is a stack of experts, whose axes Quark does not record");
  std::optional<Layer> layer;
  if (holds_codes(name, codes, DType::kFloat8E4M3)) layer = read_e4m3(parts, name, name + "_scale");
  if (holds_codes(name, codes, DType::kUInt8)) layer = read_fp4(parts, name);
  if (holds_codes(name, codes, DType::kInt8)) layer = compressed_tensors::read_integers(parts, name);
  if (holds_codes(name, codes, DType::kInt32) && codes.shape().size() == 2) layer = read_int4(parts, name);
  return layer;
}

}  // namespace
}  // namespace quark

const Dialect kQuark = {
    .name = "quark", .method = "quark", .unsupported = quark::unsupported, .read = quark::read};

}  // namespace nybble::checkpoint
