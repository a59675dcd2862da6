// Single files for ComfyUI, which nybble reads but does not write. They have no config.json. A JSON marker
// describes each layer, in a tensor called comfy_quant or in the file's header.
//
//   fp8               weight, weight_scale, and input_scale if calibrated
//   fp8, older files  weight, scale_weight, and scale_input if calibrated; no marker
//
// Their nvfp4 and mxfp8 layers have ModelOpt's names and shapes, but not its layout. Writers differ in
// whether they swizzle the scales and in which nibble comes first, and the marker records neither.

#include "checkpoint/dialects/common.hpp"

namespace nybble::checkpoint {
namespace comfyui {
namespace {

constexpr const char* kUnknownLayout =
    "ComfyUI's block scales, which may be swizzled, and whose layout the file does not record";

/// What a layer's marker says that nybble cannot run. Empty if nothing.
std::string unsupported_in(const Json& marker) {
  const Json& format = marker.is_string() ? marker : member(marker, "format");
  if (format == "nvfp4" || format == "mxfp8") return kUnknownLayout;
  if (format != "float8_e4m3fn" && format != "fp8") return text("ComfyUI's format {}", excerpt(format));
  if (!marker.is_object()) return {};
  for (const auto& [key, value] : marker.items()) {
    const bool is_harmless = key == "format" || key == "full_precision_matrix_mult" || key == "orig_dtype";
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

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (name != "weight" && !name.ends_with(".weight")) return {};
  const std::string module = without_suffix(name, "weight").value();
  const auto has = [&](const char* part) { return parts.find(module + part) != nullptr; };
  const auto refuse = [&](const std::string& scheme) {
    Parts::refuse(name, text("has {}; nybble cannot run it, so quantize the original model", scheme));
  };
  if (has("comfy_quant")) {
    if (const std::string scheme = unsupported_in(take_json(parts, module + "comfy_quant")); !scheme.empty())
      refuse(scheme);
  } else if (!has("scale_weight") && !parts.has_metadata(kLayerMarkersKey)) {
    return {};
  }
  const std::string scales = module + (has("scale_weight") ? "scale_weight" : "weight_scale");
  if (parts.find(scales) != nullptr && size_of(parts.find(scales)->dtype()) == 1) refuse(kUnknownLayout);
  if (!holds_codes(name, codes, DType::kFloat8E4M3)) return {};
  Layer layer = read_e4m3(parts, name, scales);
  if (has("scale_input"))
    layer.input_scale = parts.take(module + "scale_input", {nullptr, DType::kFloat32, {}});
  return layer;
}

}  // namespace
}  // namespace comfyui

const Dialect kComfyUi = {.name = "comfyui", .unsupported = comfyui::unsupported, .read = comfyui::read};

}  // namespace nybble::checkpoint
