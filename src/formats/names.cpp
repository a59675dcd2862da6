#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "formats/block_formats.hpp"

namespace nybble {
namespace {

constexpr auto kFormats = [] {
  std::array<std::string_view, kFormatCount> names;
  for (int i = 0; i < kFormatCount; ++i) names.at(i) = facts_of(static_cast<Format>(i)).name;
  return names;
}();

// In the order of the enum.
constexpr std::array<std::string_view, 6> kScaleRules = {"absmax", "search", "floor",
                                                         "ceil",   "even",   "rceil"};
constexpr std::array<std::string_view, 5> kGates = {"silu", "gelu", "gelu_tanh", "gpt_oss", "relu2"};
constexpr std::array<std::string_view, 3> kActivations = {"exact", "fp8", "int8"};

template <class Enum, std::size_t kCount>
Enum parse(std::string_view argument, const std::array<std::string_view, kCount>& names,
           std::string_view name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) fail("`{}` is {:?}; use one of {}", argument, name, fmt::join(names, ", "));
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view name_of(Format format) { return kFormats.at(static_cast<std::size_t>(format)); }

std::string_view name_of(ScaleRule rule) { return kScaleRules.at(static_cast<std::size_t>(rule)); }

std::string_view name_of(Gate gate) { return kGates.at(static_cast<std::size_t>(gate)); }

std::string_view name_of(Activations activations) {
  return kActivations.at(static_cast<std::size_t>(activations));
}

Activations parse_activations(std::string_view name) {
  return parse<Activations>("activations", kActivations, name);
}

Gate parse_gate(std::string_view name) { return parse<Gate>("gate", kGates, name); }

Format parse_format(std::string_view name) { return parse<Format>("format", kFormats, name); }

ScaleRule parse_scale_rule(std::string_view name) {
  return parse<ScaleRule>("scale_rule", kScaleRules, name);
}

}  // namespace nybble
