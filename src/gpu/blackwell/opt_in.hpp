#pragma once

// When Blackwell's own FP4 instructions are used. No hardware has run them, so a call takes them only if
// NYBBLE_BLACKWELL_FP4=1, or if its overrides name the GPU's FP4 x FP4 kernel.

#include "gpu/runtime.hpp"

namespace nybble::gpu::blackwell {

inline constexpr std::string_view kTcgen05Name = "tcgen05";
inline constexpr std::string_view kScaledMmaName = "scaled_mma";

/// One of the two above, or nothing if this build has neither for the GPU.
std::string_view fp4_kernel_name(const Gpu& gpu);

/// False too if the hardware does not know `format`.
bool has_opted_in(Format format, const Gpu& gpu, const detail::Overrides& overrides);

/// Calls `visitor` with the traits of a format that the hardware knows.
template <class Visitor>
decltype(auto) visit_fp4(Format format, Visitor&& visitor) {
  return format == Format::kNvfp4 ? visitor(Nvfp4{}) : visitor(Mxfp4{});
}

}  // namespace nybble::gpu::blackwell
