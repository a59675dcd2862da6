#pragma once

// The files that belong to a model besides its weights and its config: the tokenizer's, the processor's, its
// remote code, sentence-transformers' modules, a pipeline's components, an adapter, its card and its licence.
// A file belongs because the libraries know its name or because another such file names it, never because it
// lies in the folder.

#include <vector>

#include "checkpoint/files/file.hpp"

namespace nybble::checkpoint {

struct SideFiles {
  std::set<fs::path> files;  ///< Relative to the model's folder.
  /// Those of `files` that hold or describe the weights of a pipeline's components.
  std::set<fs::path> component_weights;
  std::set<std::string> faults;  ///< The errors of the JSON files whose references could not be followed.
};

SideFiles side_files(const fs::path& folder);

/// A model card or a licence, which no library reads with the weights.
bool is_document(const fs::path& file);

/// A file of peft's, which transformers applies to the weights beside it.
bool is_adapter(const fs::path& file);

/// What `folder` holds besides `files`, relative to it. A subfolder with none of `files` is one entry.
std::vector<fs::path> other_entries(const fs::path& folder, const std::set<fs::path>& files);

/// Copies a side file in pieces, and calls `between_pieces`, which may throw to cancel. JSON loses its
/// byte-order mark, on which transformers fails.
void copy_side_file(const fs::path& from, const fs::path& to, const std::function<void()>& between_pieces);

}  // namespace nybble::checkpoint
