#include "core/fail.hpp"
#include "gpu/operations.hpp"
#include "gpu/selection.hpp"

namespace nybble::gpu {
namespace {

/// Kernels count tokens in 32 bits.
constexpr int64_t kMaxTokens = int64_t{1} << 30;

template <MmaShape kShape>
constexpr Kernel mma(std::string_view name) {
  using enum Decoding;
  return {name, kShape, {},
          {launch_mma<kNvfp4, kShape>, launch_mma<kMxfp4, kShape>, launch_mma<kMxfp8, kShape>, launch_mma<kFp8, kShape>,
           launch_mma<kCodeBook, kShape>}};
}

template <WgmmaShape kShape>
constexpr Kernel wgmma(std::string_view name) {
  using enum Decoding;
  return {name, {}, kShape,
          {launch_wgmma<kNvfp4, kShape>, launch_wgmma<kMxfp4, kShape>, launch_wgmma<kMxfp8, kShape>,
           launch_wgmma<kFp8, kShape>, launch_wgmma<kCodeBook, kShape>}};
}

// Drives selection, `nybble info` and the tests. The last row takes every problem.
constexpr std::array kKernels = {
#ifdef NYBBLE_WITH_HOPPER
    wgmma<kWgmma16>("wgmma_16"),
    wgmma<kWgmma64>("wgmma_64"),
    wgmma<kWgmma256>("wgmma_256"),
#endif
#ifdef NYBBLE_WITH_MMA
    mma<kMma16>("mma_16"),
    mma<kMma64>("mma_64"),
    mma<kMma128>("mma_128"),
#endif
    Kernel{"fma", {}, {}, {launch_fma, launch_fma, launch_fma, launch_fma, launch_fma}},
};

std::uintptr_t address_of(const Rows& rows) { return reinterpret_cast<std::uintptr_t>(rows.data); }

/// The tensor-core kernels copy activations in chunks of 16 bytes.
std::shared_ptr<void> align_activations(Multiply& p, const Stream& stream) {
  const int64_t cols = p.w.encoded.cols;
  const int64_t stride = round_up(cols, 8);
  if (p.tokens == 1) p.x.stride = stride;
  if (address_of(p.x) % 16 == 0 && p.x.stride % 8 == 0 && p.x.stride <= std::numeric_limits<int>::max()) return {};
  std::shared_ptr<void> memory = stream.scratch(p.tokens * stride * 2);
  copy(Tensor(p.x.data, p.x.dtype, {p.tokens, cols}, {}, {p.x.stride, 1}),
       Tensor(memory.get(), p.x.dtype, {p.tokens, cols}, {}, {stride, 1}), stream);
  p.x = {memory.get(), p.x.dtype, stride};
  return memory;
}

void multiply(const Linear& problem, const Stream& stream) {
  const Encoded& q = problem.w.encoded;
  const std::optional<DecodeConstants> constants = decode_constants(problem.w, problem.x.dtype);
  Multiply p{problem, constants ? TileLayout(q) : TileLayout(), constants.value_or(DecodeConstants{})};
  const Choice choice = choose(problem, p.layout, constants ? std::optional(constants->decoding) : std::nullopt,
                               stream.gpu(), stream.context().overrides);
  p.schedule = choice.schedule;
  p.prefetch_tiles = choice.prefetch_tiles;
  p.weights_read_once = p.tokens <= p.schedule.tile_tokens;

  const std::shared_ptr<void> aligned = choice.kernel != &kKernels.back() ? align_activations(p, stream) : nullptr;
  std::shared_ptr<void> parts;
  if (p.schedule.split > 1 && !choice.kernel->wgmma) {
    p.split_stride = p.tokens * q.rows;
    parts = stream.scratch(p.schedule.split * p.split_stride * size_of(DType::kFloat32));
    p.y = {parts.get(), DType::kFloat32, q.rows};
  }
  p.stores_pairs = p.y.dtype == p.x.dtype && q.rows % 2 == 0 && p.y.stride % 2 == 0 && address_of(p.y) % 4 == 0 &&
                   p.y.stride <= std::numeric_limits<int>::max() && p.x_scale.rows_each == 0;
  choice.kernel->launchers.at(static_cast<size_t>(p.constants.decoding))(p, choice.launch, stream);
  if (parts) sum_splits(problem, static_cast<const float*>(parts.get()), p.schedule.split, stream);
}

}  // namespace

std::span<const Kernel> kernel_table() { return kKernels; }

std::vector<KernelInfo> linear_kernels(const Gpu& gpu) {
  std::vector<KernelInfo> kernels;
  for (const Kernel& kernel : kKernels) {
    if (kernel.runs_on(gpu)) kernels.push_back({std::string(kernel.name), gpu.proof});
  }
  return kernels;
}

void linear(const Linear& problem, const Stream& stream) {
  if (problem.tokens > kMaxTokens || problem.w.encoded.total_rows() > kMaxTokens) {
    fail("on a GPU, `x` and `w` may have up to 2^30 rows, but they have {} and {}; multiply them in pieces",
         problem.tokens, problem.w.encoded.total_rows());
  }
  multiply(problem, stream);
}

}  // namespace nybble::gpu
