#pragma once

// A checkpoint with its quantized layers put together from their parts.

#include <set>

#include "checkpoint/dialect.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/roles.hpp"
#include "nybble/checkpoint.hpp"

namespace nybble::checkpoint {

struct Model {
  ModelFiles files;
  Architecture architecture;
  ByName<Layer> layers;
  Tensors dense;              ///< Every tensor that is not part of a layer.
  std::vector<Fault> faults;  ///< Of the layers that could not be read, whose parts are in `dense`.

  /// Throws the first fault, if there is one.
  void check() const;
  [[noreturn]] void raise(const Fault& fault) const;

  /// A dense parameter as [out, in] or [experts, out, in].
  [[nodiscard]] Tensor oriented(const std::string& name) const;
};

/// Notes in the metadata which dense parameters are [in, out] by their shapes alone. Quantized, they are
/// [out, in] like any other, and nothing else would tell.
void record_transposed(Model& model);

/// Removes those notes, and returns the parameters' names.
std::set<std::string> take_transposed(Model& model);

/// For a report: the role of a dense tensor in a model that was quantized earlier.
std::string why_dense(const Model& model, const std::string& name);

/// The scheme that the config or the header names, if nybble cannot run it. Otherwise empty.
std::string unsupported_scheme(const ModelFiles& files);

/// Throws if the config names a scheme that nybble cannot run.
Model assemble(ModelFiles files);

/// `assemble`. Throws if a layer has any fault, in its parts or in their values.
Model read_model(ModelFiles files);
Model read_model(const fs::path& path, os::Mapping::Mode mode = os::Mapping::Mode::kRead);

struct Loaded {
  Tensors dense;
  ByName<Layer> layers;
  std::vector<Tensor> mappings;  ///< Each mapped file's bytes, for `release_pages`.
};

/// What `load` returns, before any layer is repacked.
Loaded load_lazily(const fs::path& path, const LoadOptions& options);

}  // namespace nybble::checkpoint
