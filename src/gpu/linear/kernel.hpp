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
  kChunks,         ///< The same, with zeros up to a whole chunk...
  kPaddedValues,   ///< ...or up to a whole tile.
  kCodes,          ///< Quantized, as they are.
  kRounded,        ///< In 8 bits, as rounding.hpp has them.
};

/// What a kernel does with activations that come as terms. See terms.hpp.
enum class TakesTerms : uint8_t {
  kNo,
  kAsTokens,  ///< It can write bare sums, which `sum_splits` adds.
  kFolding,   ///< It can also add them itself, and those of a code book.
};

struct Kernel {
  std::string name;
  Reads reads = Reads::kAnyValues;
  TakesTerms takes_terms = TakesTerms::kNo;
  bool takes_x_blocks = false;  ///< In place of terms, if the problem has both. See input_blocks.hpp.
  /// Whether a cluster adds up the parts of a split itself. Otherwise they go through memory to `sum_splits`.
  bool splits_in_clusters = false;
  bool is_opt_in = false;  ///< No hardware has run it.
  bool (*runs_on)(const Gpu& gpu) = [](const Gpu&) { return true; };
  /// Whether it does all that the problem's `fusion` and `sources` ask.
  bool (*fuses)(const Problem& p) = [](const Problem& p) {
    return p.fusion->joint.is_plain() && !p.fusion->norm.exists() && p.sources == nullptr;
  };
  /// Whether it can heed the problem's `keeps_weights`, by scaling its sums instead.
  bool (*can_keep_weights)(const Problem& p) = [](const Problem&) { return false; };
  /// The cheapest way to run the problem, or nothing if the kernel declines it.
  std::optional<Plan> (*plan)(const Request& request) = nullptr;
  void (*launch)(const Problem& problem, const Plan& plan, const Stream& stream) = nullptr;
};

using Kernels = std::vector<Kernel>;

/// Such as "wgmma" or "wgmma_fp8".
inline std::string family_name(const std::string& instruction, Activations rounding) {
  return rounding == Activations::kExact ? instruction : instruction + "_" + std::string(name_of(rounding));
}

/// Such as "wgmma_16x128".
inline std::string tile_name(const std::string& family, int tokens, int rows) {
  return family + "_" + std::to_string(tokens) + "x" + std::to_string(rows);
}

template <Decoding kDecoding>
Kernels wgmma_kernels();
template <Decoding kDecoding>
Kernels rounded_wgmma_kernels();
template <Decoding kDecoding>
Kernels rounded_mma_kernels();
template <Decoding kDecoding>
Kernel stream_kernel();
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

/// For a problem whose visits are not sorted, if a kernel takes it. That kernel can do nothing else, so it
/// has no row in the table, and naming any row rules it out.
std::optional<Choice> choose_unsorted(const Request& request);

/// Tells the caller why, if the kernel takes much longer than an ordinary problem's would.
void report_if_slow(const Problem& p, const Kernel& kernel, const Stream& stream);

}  // namespace nybble::gpu

// Instantiates a family's function for the Decoding that the build names for this file, or else for all.
#define NYBBLE_FAMILY_FOR(decoding, Result, family) template Result family<Decoding::decoding>()
#ifdef NYBBLE_DECODING
#define NYBBLE_FAMILY(...) NYBBLE_FAMILY_FOR(NYBBLE_DECODING, __VA_ARGS__)
#else
#define NYBBLE_FAMILY(...)                         \
  NYBBLE_FAMILY_FOR(kNvfp4, __VA_ARGS__);          \
  NYBBLE_FAMILY_FOR(kMxfp4, __VA_ARGS__);          \
  NYBBLE_FAMILY_FOR(kMxfp8, __VA_ARGS__);          \
  NYBBLE_FAMILY_FOR(kFp8, __VA_ARGS__);            \
  NYBBLE_FAMILY_FOR(kCodeBook, __VA_ARGS__);       \
  NYBBLE_FAMILY_FOR(kInt4, __VA_ARGS__);           \
  NYBBLE_FAMILY_FOR(kAsymmetricInt4, __VA_ARGS__); \
  NYBBLE_FAMILY_FOR(kInt8, __VA_ARGS__)
#endif
