#pragma once

// Which kernel runs a multiply, and how the work is cut: the cheapest choice under a small model of the GPU.

#include <span>
#include <string_view>

#include "gpu/linear/problem.hpp"

namespace nybble::gpu {

using Launcher = void (*)(const Problem&, const Launch&, const Stream&);

/// A row of the kernel table. With no shape it is the general kernel.
struct Kernel {
  std::string_view name;
  std::optional<SkinnyShape> skinny;
  std::optional<MmaShape> mma;
  std::optional<WgmmaShape> wgmma;
  std::array<Launcher, 5> launchers;  ///< By Decoding.
  std::optional<MatrixShape> matrix;

  [[nodiscard]] bool runs_on(const Gpu& gpu) const {
    return gpu.has_code && (!wgmma || gpu.has_wgmma) && (!matrix || has_matrix_instructions(gpu.code));
  }
};

std::span<const Kernel> kernel_table();

struct Choice {
  const Kernel* kernel = nullptr;
  Schedule schedule;
  Launch launch;
  double cycles = 0;
};

/// `decoding` is absent if only the general kernel can take the problem.
Choice choose(const Linear& problem, const TileLayout& layout, std::optional<Decoding> decoding,
              const Gpu& gpu, const detail::Overrides& overrides);

}  // namespace nybble::gpu
