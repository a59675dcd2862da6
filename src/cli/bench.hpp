#pragma once

#include "cli/terminal.hpp"
#include "nybble/info.hpp"
#include "nybble/ops.hpp"

namespace nybble::cli {

struct Benchmark {
  std::filesystem::path model;  ///< Empty: one built-in layer.
  std::vector<Format> formats;  ///< For weights that are not quantized yet.
  std::vector<int64_t> batches;
  Activations activations = Activations::kExact;
  DeviceInfo device;
};

struct GemmBenchmark {
  std::array<int64_t, 3> shape;  ///< M, N and K.
  std::vector<DType> a_types;
  std::vector<DType> b_types;
  std::vector<std::string> layouts;  ///< Such as "mk_nk": the axes of `a` and of `b`, the adjacent one last.
  std::vector<int> splits;
  DeviceInfo device;
};

// Each product is checked before it is timed.

/// Quantizes, packs and multiplies.
Outcome bench(const Benchmark& benchmark, const Context& context);
/// Every combination of types, layout and split.
Outcome bench(const GemmBenchmark& benchmark, const Context& context);

}  // namespace nybble::cli
