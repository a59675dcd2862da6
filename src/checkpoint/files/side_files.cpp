#include "checkpoint/files/side_files.hpp"

#include <algorithm>

#include "checkpoint/files/pipeline.hpp"
#include "checkpoint/files/python_source.hpp"
#include "os/glob.hpp"

namespace nybble::checkpoint {
namespace {

using Globs = std::initializer_list<const char*>;

// These lists also decide what --force may delete, so a pattern must not match what a user might add.

/// Settings that may name remote code.
constexpr Globs kSettings = {"tokenizer_config.json", "preprocessor_config.json", "processor_config.json",
                             "video_preprocessor_config.json"};
constexpr Globs kOtherSettings = {"generation_config.json", "audio_tokenizer_config.json",
                                  "chat_template.jinja", "chat_template.json", "spk_dict.pt"};
constexpr Globs kVocabularies = {"tokenizer.json",
                                 "tokenizer.[0-9]*.json",
                                 "tokenizer.model",
                                 "tokenizer.model.v[0-9]*",
                                 "tekken.json",
                                 "tiktoken.model",
                                 "*.tiktoken",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "vocab.json",
                                 "vocab.txt",
                                 "vocab-src.json",
                                 "vocab-tgt.json",
                                 "target_vocab.json",
                                 "entity_vocab.json",
                                 "merges.txt",
                                 "bpe.codes",
                                 "dict.txt",
                                 "spiece.model",
                                 "sentencepiece.model",
                                 "sentencepiece.bpe.model",
                                 "spm.model",
                                 "spm_char.model",
                                 "source.spm",
                                 "target.spm",
                                 "byte_maps.json",
                                 "emoji.json",
                                 "normalizer.json",
                                 "prophetnet.tokenizer",
                                 "word_pronunciation.json",
                                 "word_shape.json"};
constexpr Globs kSentenceTransformers = {"modules.json", "config_sentence_transformers.json",
                                         "sentence_*bert*_config.json", "sentence_xlnet_config.json",
                                         "router_config.json"};
/// What a module of sentence-transformers keeps in its own folder.
constexpr Globs kModuleFiles = {"config.json",
                                "cnn_config.json",
                                "lstm_config.json",
                                "wordembedding_config.json",
                                "whitespacetokenizer_config.json",
                                "phrasetokenizer_config.json",
                                "model.safetensors",
                                "pytorch_model.bin",
                                "model.safetensors.index.json",
                                "model-[0-9]*-of-[0-9]*.safetensors"};
/// A component's weights under other than the usual names: a variant such as fp16, or else pickles.
constexpr Globs kVariants = {"model.*.safetensors", "model.safetensors.index.*.json",
                             "diffusion_pytorch_model.*.safetensors",
                             "diffusion_pytorch_model.safetensors.index.*.json"};
constexpr Globs kPickles = {"pytorch_model*.bin", "pytorch_model.bin.index*.json",
                            "diffusion_pytorch_model*.bin", "diffusion_pytorch_model.bin.index*.json"};
constexpr Globs kAdapterFiles = {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"};
constexpr Globs kDocuments = {"README",        "README.md",        "README.txt",        "README_??.md",
                              "[Rr]eadme.md",  "modelcard.json",   "LICEN[CS]E",        "LICEN[CS]E[-._]*",
                              "Notice.md",     "*_LICEN[CS]E",     "*_LICEN[CS]E.md",   "*_LICEN[CS]E.txt",
                              "[Ll]icen[cs]e", "[Ll]icen[cs]e.md", "[Ll]icen[cs]e.txt", "COPYING",
                              "NOTICE",        "NOTICE.md",        "NOTICE.txt",        "Notice",
                              "Notice.txt",    "USE_POLICY.md"};
/// Whatever else their names match, these are somebody's secrets. `LICENSE.key` is no document.
constexpr Globs kKeys = {"*[-._][Kk][Ee][Yy]", "*[-._][Kk][Ee][Yy].*", "*.lic", "*.pem"};
/// What remote code may load by name, as a tokenizer does its vocabulary.
constexpr Globs kDataOfCode = {
    "*.model",      "*.spm",        "*.bpe",           "*.vocab",          "*.jinja",      "*vocab*.txt",
    "*vocab*.json", "*merges*.txt", "*tokenizer*.txt", "*tokenizer*.json", "*config*.json"};

bool matches_any(Globs globs, const std::string& name) {
  return std::ranges::any_of(globs, [&](const char* glob) { return os::matches_glob(glob, name); });
}

bool is_named(Globs globs, const fs::path& file) { return matches_any(globs, to_text(file.filename())); }

/// Follows the references from file to file. All paths are relative to the model's folder.
class SideFileSearch {
 public:
  explicit SideFileSearch(const fs::path& root) : root_(root), spelling_(root) {
    add_known_names({});
    add_code_named_in(json_of(kConfigFile), {});
    add_code("custom_generate/generate.py");
    add("custom_generate/requirements.txt");
    if (is_file("adapter_config.json")) add_matching({}, kAdapterFiles);
    for (const fs::path& name : list({})) {
      // A processor keeps each further tokenizer in a folder such as qformer_tokenizer.
      if (is_named({"*_tokenizer"}, name) && is_file(name / "tokenizer_config.json") &&
          (is_file("processor_config.json") || is_file("preprocessor_config.json"))) {
        add_known_names(name);
      }
    }
    for (const Json& module : json_of("modules.json")) {
      add_module(to_path(string_of(member(module, "path"))));
      add_class(string_of(member(module, "type")), {});
    }
    add_pipeline();
    read_code();
    for (const char* rewritten : {kConfigFile, kModelOptConfigFile, kGptqConfigFile})
      found_.files.erase(spelling_.of(rewritten));
  }

  [[nodiscard]] const SideFiles& found() const { return found_; }

 private:
  const fs::path& root_;
  Spelling spelling_;
  SideFiles found_;
  std::set<fs::path> modules_;
  std::vector<fs::path> unread_code_;

  [[nodiscard]] bool is_file(const fs::path& file) const {
    return stays_in_folder(file) && os::is_file(root_ / file);
  }

  [[nodiscard]] std::set<fs::path> list(const fs::path& folder) const {
    return os::is_folder(root_ / folder) ? os::entries_of(root_ / folder) : std::set<fs::path>();
  }

  /// Null if the file is absent or is not JSON.
  Json json_of(const fs::path& file) {
    try {
      return is_file(file) ? read_json_value(root_ / file) : Json();
    } catch (const Error& error) {
      found_.faults.insert(error.what());
      return {};
    }
  }

  /// True if the file exists and is new here.
  bool add(const fs::path& file) { return is_file(file) && found_.files.insert(spelling_.of(file)).second; }

  void add_matching(const fs::path& folder, Globs globs) {
    for (const fs::path& name : list(folder)) {
      if (is_named(globs, name) && !is_named(kKeys, name)) add(folder / name);
    }
  }

  void add_known_names(const fs::path& folder) {
    for (const Globs globs : {kSettings, kOtherSettings, kVocabularies, kSentenceTransformers, kDocuments}) {
      add_matching(folder, globs);
    }
    add_matching(folder / "additional_chat_templates", {"*.jinja"});
    for (const char* name : kSettings) add_code_named_in(json_of(folder / name), folder);
  }

  void add_module(const fs::path& name, const fs::path& parent = {}) {
    if (!name.empty() && !stays_in_folder(name)) return;
    fs::path folder = (parent / name / "").lexically_normal().parent_path();
    if (folder == ".") folder.clear();
    if (!modules_.insert(folder).second) return;
    if (!folder.empty()) {
      add_known_names(folder);
      add_matching(folder, kModuleFiles);
      add_code_named_in(json_of(folder / kConfigFile), folder);
    }
    // A router's own modules lie in folders below it.
    for (const char* config : {"router_config.json", kConfigFile}) {
      const Json router = json_of(folder / config);
      if (!parent.empty() || !member(router, "types").is_object() || !router.contains("structure")) continue;
      for (const auto& route : router["types"].items()) {
        add_module(to_path(route.key()), folder / ".");
        add_class(string_of(route.value()), {});
      }
    }
  }

  void add_pipeline() {
    const Json index = json_of(kPipelineFile);
    for (const std::string& name : index.is_object() ? components_of(root_) : std::vector<std::string>()) {
      add(kPipelineFile);
      const fs::path folder = to_path(name);
      add_known_names(folder);
      add(folder / "scheduler_config.json");
      add_code_named_in(json_of(folder / kConfigFile), folder);
      // Remote code has its file's name in place of a library's.
      add_code(folder / to_path(string_of(index[name].front()) + ".py"));
      add_component_weights(folder);
    }
    if (const Json& custom = member(index, "_class_name"); custom.is_array() && !custom.empty())
      add_code(to_path(string_of(custom.front()) + ".py"));
  }

  /// One set of them, since a repository often has several.
  void add_component_weights(const fs::path& folder) {
    std::set<fs::path> names;
    for (const WeightNames& usual : kWeightNames) {
      if (names.empty()) names = weight_files(root_ / folder, usual);
    }
    for (const Globs globs : {kVariants, kPickles}) {
      if (!names.empty()) break;
      names = list(folder);
      std::erase_if(names, [&](const fs::path& name) { return !is_named(globs, name); });
    }
    names.insert({kConfigFile, kModelOptConfigFile});
    for (const char* config : kQweightConfigFiles) {
      if (is_qweight_config(root_ / folder / config)) names.insert(config);
    }
    for (const fs::path& name : names) {
      if (add(folder / name)) found_.component_weights.insert(spelling_.of(folder / name));
    }
  }

  void add_code(const fs::path& file) {
    if (add(file)) unread_code_.push_back(file.lexically_normal());
  }

  /// `reference` is "module.Class", or "repository--module.Class".
  void add_class(std::string reference, const fs::path& folder) {
    if (const size_t dashes = reference.rfind("--"); dashes != std::string::npos)
      reference.erase(0, dashes + 2);
    const size_t dot = reference.rfind('.');
    if (dot == std::string::npos) return;
    for (const fs::path& file : files_of_module(reference.substr(0, dot), folder)) add_code(file);
  }

  void add_code_named_in(const Json& value, const fs::path& folder, bool names_classes = false) {
    if (names_classes && value.is_string()) add_class(string_of(value), folder);
    if (!value.is_structured()) return;
    for (const auto& item : value.items()) {
      add_code_named_in(item.value(), folder,
                        names_classes || item.key() == "auto_map" || item.key() == "custom_pipelines");
    }
  }

  void read_code() {
    constexpr size_t kMostCodeBytes = size_t{1} << 24;
    while (!unread_code_.empty()) {
      const fs::path file = unread_code_.back();
      unread_code_.pop_back();
      const std::string code = read_start(os::File(root_ / file, os::File::Mode::kRead), kMostCodeBytes);
      for (const fs::path& imported : imported_files(code, file.parent_path())) add_code(imported);
      for (const std::string& quoted : quoted_file_names(code)) {
        if (!matches_any(kDataOfCode, quoted.substr(quoted.rfind('/') + 1))) continue;
        const fs::path name = to_path(quoted);
        add(file.parent_path() / name);
        // The code of a sentence-transformers module looks in that module's folder.
        for (const fs::path& module : modules_) add(module / name);
      }
    }
  }
};

void list_others(const fs::path& root, const fs::path& folder, const std::set<fs::path>& files,
                 std::vector<fs::path>& others) {
  for (const fs::path& name : os::entries_of(root / folder)) {
    const fs::path entry = folder / name;
    // Paths sort part by part, so whatever lies below `entry` follows it at once.
    const auto next = files.lower_bound(entry);
    if (next == files.end() ||
        std::mismatch(entry.begin(), entry.end(), next->begin(), next->end()).first != entry.end()) {
      others.push_back(entry);
    } else if (*next != entry) {
      list_others(root, entry, files, others);
    }
  }
}

}  // namespace

SideFiles side_files(const fs::path& folder) { return SideFileSearch(folder).found(); }

bool is_document(const fs::path& file) { return is_named(kDocuments, file); }

bool is_adapter(const fs::path& file) { return is_named(kAdapterFiles, file); }

std::vector<fs::path> other_entries(const fs::path& folder, const std::set<fs::path>& files) {
  std::vector<fs::path> others;
  list_others(folder, {}, Spelling(folder).of(files), others);
  return others;
}

void copy_side_file(const fs::path& from, const fs::path& to, const std::function<void()>& between_pieces) {
  const os::File source(from, os::File::Mode::kRead);
  const bool has_mark = read_start(source, kTellingBytes).starts_with(kByteOrderMark);
  const int64_t skipped = has_mark && from.extension() == ".json" ? std::ssize(kByteOrderMark) : 0;
  const os::File copy(to, os::File::Mode::kCreate);
  copy.reserve(source.version().size - skipped);
  for_each_piece(source, [&](int64_t offset, std::string_view piece) {
    if (offset == 0) piece.remove_prefix(lesser(piece.size(), static_cast<size_t>(skipped)));
    copy.write(offset == 0 ? 0 : offset - skipped, piece);
    between_pieces();
  });
  copy.sync();
}

}  // namespace nybble::checkpoint
