#include "models/loaded_names.hpp"

#include <algorithm>

#include "models/split.hpp"

namespace nybble::models {
namespace {

/// Adds what the rule makes of `path` to `results`. `Architecture::renames` explains the rules.
void rename(const ModulePath& path, std::string_view rule, std::vector<ModulePath>& results) {
  const bool at_start = rule.starts_with('^');
  if (at_start) rule.remove_prefix(1);
  const std::vector<std::string_view> from = split(rule.substr(0, rule.find('>')), '.');
  const auto found = std::ranges::search(path, from, [](const std::string& part, std::string_view wanted) {
    return wanted == "#" ? is_index(part) : part == wanted;
  });
  if (found.empty() || (at_start && found.begin() != path.begin())) return results.push_back(path);

  std::vector<std::string_view> replacements = split(rule.substr(rule.find('>') + 1), '|');
  if (replacements.empty()) replacements.emplace_back();
  for (const std::string_view replacement : replacements) {
    ModulePath& result = results.emplace_back(path.begin(), found.begin());
    for (const std::string_view part : split(replacement, '.')) {
      result.emplace_back(part == "#" ? *std::ranges::find_if(found, is_index) : part);
    }
    result.insert(result.end(), found.end(), path.end());
  }
}

}  // namespace

ModulePath path_of(std::string_view module) {
  ModulePath path;
  for (const std::string_view part : split(module, '.')) {
    if (part != "model" && part != "language_model") path.emplace_back(part);
  }
  return path;
}

bool is_index(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
}

std::vector<ModulePath> loaded_paths(std::string_view module, const Architecture& architecture) {
  std::vector<ModulePath> paths = {path_of(module)};
  for (const std::string_view rule : architecture.renames) {
    std::vector<ModulePath> renamed;
    for (const ModulePath& path : paths) rename(path, rule, renamed);
    paths = std::move(renamed);
  }
  return paths;
}

std::vector<std::string> tied_heads(const Architecture& architecture) {
  std::vector<std::string> heads = {"lm_head"};
  heads.insert(heads.end(), architecture.tied_heads.begin(), architecture.tied_heads.end());
  return heads;
}

}  // namespace nybble::models
