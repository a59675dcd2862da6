// Single files for ComfyUI, which nybble reads but does not write. They have no config.json. A JSON marker
// describes each layer, in a tensor called comfy_quant or in the file's header.
//
//   fp8, int8         weight, weight_scale, and input_scale if calibrated
//   fp8, older files  weight, scale_weight, and scale_input if calibrated; no marker
//   mxfp8             weight, weight_scale
//   nvfp4             weight, weight_scale, weight_scale_2, and input_scale if calibrated
//
// The last two have ModelOpt's names, but their scales are swizzled, and a byte's first code is its high
// nibble.

#include "checkpoint/dialects/integers.hpp"

namespace nybble::checkpoint {
namespace comfyui {
namespace {

/// What a layer's marker says that nybble cannot run. Empty if nothing.
std::string unsupported_in(const Json& marker) {
  const Json& format = marker.is_string() ? marker : member(marker, "format");
  const bool has_blocks = format == "nvfp4" || format == "mxfp8";
  if (!has_blocks && format != "float8_e4m3fn" && format != "fp8" && format != "int8_tensorwise")
    return text("ComfyUI's format {}", excerpt(format));
  if (!marker.is_object()) return {};
  for (const auto& [key, value] : marker.items()) {
    // The scales' shape is checked against the format's own blocks, whatever the group_size.
    const bool is_harmless = key == "format" || key == "full_precision_matrix_mult" || key == "orig_dtype" ||
                             key == "orig_shape" || key == "per_row" || (key == "group_size" && has_blocks);
    if (!is_harmless && !value.is_null() && value != false) return text("ComfyUI's option {:?}", key);
  }
  return {};
}

std::string unsupported(const ModelFiles& files) {
  const auto found = files.contents.metadata.find(kLayerMarkersKey);
  if (found == files.contents.metadata.end()) return {};
  const Json header = parse_object(found->second, files.path, kLayerMarkersKey);
  for (const Json& marker : member(header, "layers")) {
    if (std::string scheme = unsupported_in(marker); !scheme.empty()) return scheme;
  }
  return {};
}

/// ModelOpt puts its config in the header when it exports for ComfyUI, with or without markers. It swizzles
/// only on request, and keeps its own order of nibbles.
bool is_another_librarys_export(const Parts& parts) {
  const bool has_header_config = parts.has_metadata(kHeaderConfigKey);
  if (parts.has_metadata(kLayerMarkersKey)) return has_header_config || !parts.method().empty();
  return has_header_config && parts.method().starts_with(kModelOpt.method);
}

Layer read_swizzled(Parts& parts, const std::string& name, Format format) {
  Shape shape = matrix_shape(name, parts.take(name));
  shape.back() *= 8 / code_bits(format);
  QuantizedTensor q = outline("load", format, shape, DType::kFloat32, {});
  if (const std::string reason = irregularity(q); !reason.empty())
    Parts::refuse(name, text("is {} of shape {}, but {}", name_of(format), shape, reason));
  const Shape padded = {round_up<int64_t>(shape[0], 128), round_up<int64_t>(q.scales.shape().back(), 4)};
  const Tensor codes = parts.take(name, q.codes);
  const Tensor scales = parts.take(name + "_scale", {nullptr, q.scales.dtype(), padded});
  if (q.global_scale) q.global_scale = parts.take(name + "_scale_2", {nullptr, DType::kFloat32, {}});
  if (format == Format::kMxfp8) q.codes = codes;

  Layer layer{.name = name, .weight = q, .stored_scales = scales};
  layer.repack = [q, codes, scales] {
    QuantizedTensor whole = q;
    whole.codes = q.format == Format::kNvfp4 ? swapped_nibbles(codes) : codes;
    QuantizedTensor swizzled = whole;
    swizzled.scales = scales;
    swizzled.scale_layout = ScaleLayout::kSwizzled;
    const Context context;
    whole.scales =
        elements_of(plain_scales({"load", {}, context}, swizzled, 0, q.scales.numel()), 0, q.scales.shape());
    return whole;
  };
  return layer;
}

Layer read_int8(Parts& parts, const std::string& name) {
  const Tensor& scales = take_scales(parts, name + "_scale");
  const BlockSize block = {scales.numel() == 1 ? BlockSize::kWhole : 1, BlockSize::kWhole};
  QuantizedTensor q = outline("load", Format::kInt8, matrix_shape(name, parts.take(name)), scales.dtype(),
                              {.block_size = block});
  q.codes = parts.take(name, q.codes);
  q.scales = parts.take(name + "_scale", q.scales);
  return {.name = name, .weight = q};
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (name != "weight" && !name.ends_with(".weight")) return {};
  const std::string module = without_suffix(name, "weight").value();
  const auto has = [&](const char* part) { return parts.find(module + part) != nullptr; };
  const auto refuse = [&](const std::string& scheme) {
    Parts::refuse(name, text("has {}; nybble cannot run it, so quantize the original model", scheme));
  };
  const std::string scales = module + (has("scale_weight") ? "scale_weight" : "weight_scale");
  const bool has_block_scales = parts.find(scales) != nullptr && size_of(parts.find(scales)->dtype()) == 1;
  if (has("comfy_quant")) {
    if (const std::string scheme = unsupported_in(take_json(parts, module + "comfy_quant")); !scheme.empty())
      refuse(scheme);
  } else if (has_block_scales && is_another_librarys_export(parts)) {
    refuse(
        "block scales that another library wrote for ComfyUI, without recording whether they are swizzled");
  } else if (!has("scale_weight") && !parts.has_metadata(kLayerMarkersKey)) {
    return {};
  }
  if (codes.shape().size() != 2) return {};
  if (has_block_scales && codes.dtype() == DType::kUInt8) return read_swizzled(parts, name, Format::kNvfp4);
  if (has_block_scales && codes.dtype() == DType::kFloat8E4M3)
    return read_swizzled(parts, name, Format::kMxfp8);
  if (codes.dtype() == DType::kInt8 && parts.method().empty()) return read_int8(parts, name);
  if (codes.dtype() != DType::kFloat8E4M3) return {};
  Layer layer = read_e4m3(parts, name, scales);
  if (has("scale_input"))
    layer.input_scale = parts.take(module + "scale_input", {nullptr, DType::kFloat32, {}});
  return layer;
}

}  // namespace
}  // namespace comfyui

const Dialect kComfyUi = {.name = "comfyui", .unsupported = comfyui::unsupported, .read = comfyui::read};

}  // namespace nybble::checkpoint
