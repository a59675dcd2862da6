#pragma once

#include "cli/terminal.hpp"
#include "nybble/info.hpp"
#include "nybble/quantized.hpp"

namespace nybble::cli {

struct Benchmark {
  std::filesystem::path model;  ///< Empty: one built-in layer.
  std::vector<Format> formats;  ///< For weights that are not quantized yet.
  std::vector<int64_t> batches;
  DeviceInfo device;
};

/// Quantizes, packs and multiplies. Each product is checked before it is timed.
Outcome bench(const Benchmark& benchmark, const Context& context);

}  // namespace nybble::cli
