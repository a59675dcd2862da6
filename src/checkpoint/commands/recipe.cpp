#include "checkpoint/commands/recipe.hpp"

#include <algorithm>

#include "checkpoint/files/pipeline.hpp"

namespace nybble::checkpoint {
namespace {

/// A model's tables of tokens, and how they belong together.
struct Vocabulary {
  std::vector<std::string> embeddings;
  std::vector<std::string> heads;

  explicit Vocabulary(const Model& model) {
    for (const auto& [name, tensor] : model.dense) {
      const Table table = table_of(name, tensor.shape(), model.architecture);
      if (table != Table::kNone) (table == Table::kOutputs ? heads : embeddings).push_back(name);
    }
  }

  /// A tied head is usually not stored. transformers unties one that is stored with values of its own.
  [[nodiscard]] bool is_tied(const Model& model) const {
    const auto repeats_embedding = [&](const std::string& head) {
      return std::ranges::any_of(embeddings, [&](const std::string& embedding) {
        return are_same_tensor(model.dense.at(head), model.dense.at(embedding));
      });
    };
    return model.architecture.ties_head != false && !embeddings.empty() &&
           std::ranges::all_of(heads, repeats_embedding);
  }
};

}  // namespace

std::vector<fs::path> models_to_quantize(const fs::path& source, const Recipe& recipe) {
  const std::vector<std::string> all = components_of(source);
  if (all.empty() && recipe.components.empty()) return {source};
  if (all.empty()) fail_in(source, "--component is for a pipeline's folder, which has a {}", kPipelineFile);
  std::set<fs::path> folders;
  for (const std::string& name : recipe.components.empty() ? denoisers_of(source) : recipe.components) {
    if (std::ranges::count(all, name) == 0) fail("--component is {:?}; use one of {}", name, all);
    folders.insert(source / to_path(name));
  }
  if (folders.empty())
    fail_in(source, "it has no transformer or unet; choose among {} with --component", all);
  return {folders.begin(), folders.end()};
}

void check_recipe(const Recipe& recipe, std::span<const Model> models) {
  const auto any_model = [&](const auto& test) { return std::ranges::any_of(models, test); };
  for (const std::string& pattern : recipe.skip) {
    const auto is_match = [&](const auto& entry) { return matches(pattern, entry.first); };
    if (!any_model([&](const Model& model) { return std::ranges::any_of(model.dense, is_match); }))
      fail("--skip {:?} matches no tensor; give whole parts of a name, as in layers.0 or mlp.*_proj",
           pattern);
  }
  std::vector<std::string> layers;
  for (const Model& model : recipe.rules.empty() ? std::span<const Model>() : models) {
    for (const auto& [name, tensor] : model.dense) {
      if (reason_to_keep(name, tensor.shape(), model.architecture).empty()) layers.push_back(name);
    }
  }
  models::check_rules(recipe.rules, layers);
  const auto has_embedding = [](const Model& model) { return !Vocabulary(model).embeddings.empty(); };
  const auto has_head = [](const Model& model) {
    const Vocabulary vocabulary(model);
    return !vocabulary.heads.empty() || vocabulary.is_tied(model);
  };
  if (recipe.embeddings && !any_model(has_embedding))
    fail("--embeddings finds no embedding with as many rows as the config's vocab_size; leave it out");
  if (recipe.head && !any_model(has_head))
    fail("--head finds no output head with as many rows as the config's vocab_size; leave it out");
}

Tables tables_to_pack(const Model& model, const Recipe& recipe) {
  if (!recipe.embeddings && !recipe.head) return {};
  const Vocabulary vocabulary(model);
  const bool is_tied = vocabulary.is_tied(model);
  if (is_tied && recipe.embeddings && recipe.head && recipe.embeddings != recipe.head) {
    fail("--embeddings is {} and --head is {}, but this model's are one matrix; give one of the two",
         name_of(*recipe.embeddings), name_of(*recipe.head));
  }
  Tables tables;
  const auto pack = [&](const std::vector<std::string>& names, std::optional<Format> own,
                        std::optional<Format> other) {
    const std::optional<Format> format = own || !is_tied ? own : other;
    for (size_t i = 0; format && i < names.size(); ++i) tables.formats[names[i]] = *format;
  };
  pack(vocabulary.embeddings, recipe.embeddings, recipe.head);
  if (is_tied && model.architecture.ties_head == true) {
    tables.dropped.insert(vocabulary.heads.begin(), vocabulary.heads.end());
  } else {
    pack(vocabulary.heads, recipe.head, recipe.embeddings);
  }
  return tables;
}

}  // namespace nybble::checkpoint
