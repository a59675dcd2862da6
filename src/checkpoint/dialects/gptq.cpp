// GPTQ, which AutoGPTQ and GPTQModel write, and auto-round, which borrows its layout or AWQ's. qweight.hpp
// has the tensors.

#include <algorithm>
#include <bit>

#include "checkpoint/dialects/patterns.hpp"
#include "checkpoint/dialects/qweight.hpp"
#include "nybble/info.hpp"

namespace nybble::checkpoint {
namespace gptq {
namespace {

constexpr int64_t kLongestGroup = 1024;

extern const Dialect kVersion2;

std::optional<Layer> read_auto_round(Parts& parts, const std::string& name, const Tensor& codes) {
  return parts.method() == kAutoRound.method ? read_qweight(parts, name, codes) : std::nullopt;
}

std::string objection(const QuantizedTensor& weight) {
  if (std::string reason = qweight_objection(weight); !reason.empty()) return reason;
  const int64_t group = weight.block_size.cols;
  const bool is_usual = group <= kLongestGroup && std::has_single_bit(static_cast<uint64_t>(group));
  return group == BlockSize::kWhole || is_usual ? "" : "its groups are a row, or a power of two up to 1024";
}

template <int kVersion>
Tensors store(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  const std::string module = module_of(layer.name);
  const Tensor zeros = words_of(zero_fields_by_group(q), q.format);
  return {{module + ".qweight", transposed_copy(words_from_codes(q.codes, q.format))},
          {module + ".qzeros", kVersion == 1 ? plus_in_each_field(zeros, q.format, -1) : zeros},
          {module + ".scales", scales_by_group(q)},
          {module + ".g_idx", group_index_of(q)}};
}

Json settings_of(const QuantizedTensor& q) {
  return {{"bits", code_bits(q.format)}, {"group_size", q.block_size.cols}, {"sym", !q.zero_points}};
}

/// For the layers that differ from `usual`, or are dense. No two patterns catch one layer, so their order,
/// which decides among those that do, need not be kept.
Json overrides(const Contents& contents, const Json& usual) {
  Json dynamic = Json::object();
  for (const Layer& layer : contents.layers) {
    if (settings_of(layer.weight) == usual) continue;
    for (const std::string& pattern : patterns_for(module_of(layer.name), contents.architecture))
      dynamic["+:" + pattern] = settings_of(layer.weight);
  }
  // Readers expect codes only within the numbered layers.
  Contents within_layers = contents;
  std::erase_if(within_layers.dense_modules, [](const std::string& module) {
    return std::ranges::none_of(models::path_of(module), models::is_index);
  });
  for (const std::string& pattern : dense_patterns(within_layers)) dynamic["-:" + pattern] = Json::object();
  return dynamic;
}

template <int kVersion>
Json configure(const Contents& contents) {
  std::map<Json, int64_t> counts;
  for (const Layer& layer : contents.layers) ++counts[settings_of(layer.weight)];
  Json config = std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })->first;
  if (const Json dynamic = overrides(contents, config); !dynamic.empty()) config["dynamic"] = dynamic;
  const auto any_layer = [&](const auto& test) { return std::ranges::any_of(contents.layers, test); };
  const char* format = kVersion == 1 ? "gptq" : "gptq_v2";
  config.update(
      {{"quant_method", kGptq.method},
       {"checkpoint_format", format},
       {"format", format},
       {"pack_dtype", "int32"},
       {"desc_act", any_layer([](const Layer& layer) { return layer.weight.group_index.has_value(); })},
       {"lm_head", any_layer([](const Layer& layer) { return matches("lm_head", layer.name); })},
       {"meta", {{"quantizer", Json::array({text("nybble:{}", version())})}}}});
  return config;
}

template <int kVersion>
constexpr Dialect dialect() {
  return {.name = "gptq",
          .method = "gptq",
          .has_float16_scales = true,
          // Every engine reads v1, but it has no agreed way to store a zero point of 0.
          .for_zero_points = kVersion == 1 ? &kVersion2 : nullptr,
          .unsupported = unsupported_qweight,
          .read = read_qweight,
          .objection = objection,
          .store = store<kVersion>,
          .configure = configure<kVersion>};
}

const Dialect kVersion2 = dialect<2>();

}  // namespace
}  // namespace gptq

const Dialect kGptq = gptq::dialect<1>();

const Dialect kAutoRound = {.name = "auto-round", .method = "auto-round", .read = gptq::read_auto_round};

}  // namespace nybble::checkpoint
