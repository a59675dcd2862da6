#include "checkpoint/dialects/patterns.hpp"

#include <algorithm>
#include <span>

#include "checkpoint/roles.hpp"
#include "core/fail.hpp"
#include "models/loaded_names.hpp"

namespace nybble::checkpoint {
namespace {

using models::ModulePath;
using Run = std::span<const std::string>;

/// What `ModulePath` leaves out.
constexpr const char* kWrappers = R"((model\.|language_model\.)*)";

/// The cost of a name grows as the square of its depth. No model comes near this.
constexpr size_t kMaxDepth = 32;

std::string escaped(std::string_view name) {
  std::string pattern;
  for (const char c : name) {
    if (std::string_view(R"(\.^$*+?()[]{}|)").find(c) != std::string_view::npos) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

/// A pattern for the parts from `first` on. Wrappers may lie between them, though not within a numbered
/// layer.
std::string pattern_from(Run parts, size_t first) {
  const auto first_index = static_cast<size_t>(std::ranges::find_if(parts, models::is_index) - parts.begin());
  std::string pattern = escaped(parts[first]);
  for (size_t i = first + 1; i < parts.size(); ++i) {
    pattern += text(R"(\.{}{})", i < first_index ? kWrappers : "", escaped(parts[i]));
  }
  return pattern;
}

/// As stored and as loaded. A checkpoint does not say which of the two it uses, and engines keep the first.
std::set<ModulePath> paths_of(const std::string& module, const Architecture& architecture) {
  if (static_cast<size_t>(std::ranges::count(module, '.')) >= kMaxDepth) return {};
  std::set<ModulePath> paths = {models::path_of(module)};
  for (ModulePath& path : models::loaded_paths(module, architecture)) paths.insert(std::move(path));
  paths.erase(ModulePath());
  return paths;
}

bool has_prefix(const std::set<std::string>& names, const std::string& prefix) {
  const auto next = names.lower_bound(prefix);
  return next != names.end() && next->starts_with(prefix);
}

std::string reversed(const std::string& name) { return {name.rbegin(), name.rend()}; }

/// The quantized modules and all that hold one.
class QuantizedTree {
 public:
  explicit QuantizedTree(const Contents& contents) {
    for (const Layer& layer : contents.layers) {
      for (const ModulePath& path : paths_of(module_of(layer.name), contents.architecture)) {
        for (size_t depth = path.size(); depth > 0 && keys_.insert(key(Run(path).first(depth))).second;)
          --depth;
      }
    }
  }

  [[nodiscard]] bool contains(Run path) const { return keys_.contains(key(path)); }
  [[nodiscard]] bool any_ends_with(Run parts) const { return has_prefix(keys_, key(parts)); }

 private:
  std::set<std::string> keys_;

  /// Backwards, so that names with the same end are neighbours.
  static std::string key(Run parts) { return reversed(text(".{}", fmt::join(parts, "."))); }
};

/// Catches the largest module around `path` that holds nothing quantized. Empty if there is none.
std::string pattern_around(const ModulePath& path, const QuantizedTree& quantized) {
  size_t depth = 1;
  while (depth <= path.size() && quantized.contains(Run(path).first(depth))) ++depth;
  if (depth > path.size()) return {};
  const Run dense = Run(path).first(depth);
  for (size_t first = depth; first-- > 0;) {
    if (models::is_index(dense[first]) || quantized.any_ends_with(dense.subspan(first))) continue;
    return text(R"((.*\.)?{}(\..*)?$)", pattern_from(dense, first));
  }
  return text(R"({}{}(\..*)?$)", kWrappers, pattern_from(dense, 0));
}

}  // namespace

std::set<std::string> dense_patterns(const Contents& contents) {
  const QuantizedTree quantized(contents);
  std::set<std::string> patterns;
  for (const std::string& module : contents.dense_modules) {
    for (const ModulePath& path : paths_of(module, contents.architecture))
      patterns.insert(pattern_around(path, quantized));
  }
  patterns.erase("");
  return patterns;
}

std::vector<std::string> patterns_for(const std::string& module, const Architecture& architecture) {
  std::vector<std::string> patterns;
  for (const ModulePath& path : paths_of(module, architecture))
    patterns.push_back(text("{}{}$", kWrappers, pattern_from(path, 0)));
  return patterns;
}

std::vector<std::string> modules_to_skip(const Contents& contents) {
  std::set<std::string> starts;
  std::set<std::string> ends;
  for (const Layer& layer : contents.layers) {
    starts.insert(module_of(layer.name));
    for (const ModulePath& path : paths_of(module_of(layer.name), contents.architecture))
      ends.insert(reversed(text("model.language_model.model.{}", fmt::join(path, "."))));
    ends.insert(reversed(module_of(layer.name)));
  }
  std::vector<std::string> entries;
  for (const std::string& module : contents.dense_modules) {
    // Unanchored, "mlp.gate" would skip "mlp.gate_proj" too.
    const bool too_wide = has_prefix(starts, module) || has_prefix(ends, reversed(module));
    const bool is_plain =
        escaped(module).size() == module.size() + static_cast<size_t>(std::ranges::count(module, '.'));
    entries.push_back(!is_plain ? escaped(module) + "$" : too_wide ? module + "$" : module);
  }
  std::ranges::copy(dense_patterns(contents), std::back_inserter(entries));
  return entries;
}

std::string experts_holding(const std::string& module) {
  const ModulePath path = models::path_of(module);
  if (path.size() < 3 || path[path.size() - 3] != "experts" || !models::is_index(path[path.size() - 2]))
    return {};
  return module.substr(0, module.rfind("experts." + path[path.size() - 2])) + "experts";
}

}  // namespace nybble::checkpoint
