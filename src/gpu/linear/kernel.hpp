#pragma once

// A row of the table of multiply kernels. Each file in kernels/ makes its own rows, and so holds all that is
// known of its kernel: its shapes, what it supports, what it costs and how it is launched.

#include <string>
#include <vector>

#include "gpu/linear/decoding.hpp"
#include "gpu/linear/planning.hpp"

namespace nybble::gpu {

/// How a kernel reads activations.
enum class Reads : uint8_t {
  kAnyValues,
  kAlignedValues,  ///< 16-bit, in rows that are aligned to 16 bytes.
  kPaddedValues,   ///< The same, with zeros up to a whole tile.
  kCodes,          ///< Quantized, as they are.
};

struct Kernel {
  std::string name;
  Reads reads = Reads::kAnyValues;
  /// Whether a cluster adds up the parts of a split itself. Otherwise they go through memory to `sum_splits`.
  bool splits_in_clusters = false;
  bool is_opt_in = false;  ///< No hardware has run it.
  bool (*runs_on)(const Gpu& gpu) = [](const Gpu&) { return true; };
  /// Whether it does all that the problem's `fusion` and `sources` ask.
  bool (*fuses)(const Problem& p) = [](const Problem& p) {
    return p.fusion->joint.is_plain() && !p.fusion->stages_input() && p.sources == nullptr;
  };
  /// The cheapest way to run the problem, or nothing if the kernel declines it.
  std::optional<Plan> (*plan)(const Request& request) = nullptr;
  void (*launch)(const Problem& problem, const Plan& plan, const Stream& stream) = nullptr;
};

using Kernels = std::vector<Kernel>;

/// Such as "wgmma_16x128".
inline std::string tile_name(const std::string& family, int tokens, int rows) {
  return family + "_" + std::to_string(tokens) + "x" + std::to_string(rows);
}

template <Decoding kDecoding>
Kernels wgmma_kernels();
template <Decoding kDecoding>
Kernels stream_kernels();
template <Decoding kDecoding>
Kernels skinny_kernels();
template <Decoding kDecoding>
Kernels mma_kernels();
Kernels matrix_kernels(Decoding decoding);
Kernel tcgen05_kernel();
Kernel scaled_mma_kernel();
Kernel fma_kernel();

struct Choice {
  const Kernel& kernel;
  Plan plan;
};

/// The kernel that promises the least time. If the overrides name some and all decline, it throws
/// KernelDeclined. It may be one that does not fuse what the problem asks, if that is quicker even so.
Choice choose(const Request& request);

/// The same among those that do fuse it, if there is one.
std::optional<Choice> choose_fusing(const Request& request);

}  // namespace nybble::gpu
