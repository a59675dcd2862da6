#include "core/fail.hpp"
#include "gpu/blackwell/opt_in.hpp"
#include "gpu/operations.hpp"
#include "gpu/linear/kernel.hpp"

namespace nybble::gpu {
namespace {

/// Kernels count tokens in 32 bits.
constexpr int64_t kMaxTokens = int64_t{1} << 30;

template <SkinnyShape kShape>
constexpr Kernel skinny(std::string_view name) {
  using enum Decoding;
  return {name,
          kShape,
          {},
          {},
          {launch_skinny<kNvfp4, kShape>, launch_skinny<kMxfp4, kShape>, launch_skinny<kMxfp8, kShape>,
           launch_skinny<kFp8, kShape>, launch_skinny<kCodeBook, kShape>}};
}

template <MmaShape kShape>
constexpr Kernel mma(std::string_view name) {
  using enum Decoding;
  return {name,
          {},
          kShape,
          {},
          {launch_mma<kNvfp4, kShape>, launch_mma<kMxfp4, kShape>, launch_mma<kMxfp8, kShape>,
           launch_mma<kFp8, kShape>, launch_mma<kCodeBook, kShape>}};
}

template <WgmmaShape kShape>
constexpr Kernel wgmma(std::string_view name) {
  using enum Decoding;
  return {name,
          {},
          {},
          kShape,
          {launch_wgmma<kNvfp4, kShape>, launch_wgmma<kMxfp4, kShape>, launch_wgmma<kMxfp8, kShape>,
           launch_wgmma<kFp8, kShape>, launch_wgmma<kCodeBook, kShape>}};
}

template <MatrixShape kShape>
constexpr Kernel matrix(std::string_view name) {
  Kernel kernel{.name = name, .matrix = kShape};
  kernel.launchers.fill(launch_matrix<kShape>);
  return kernel;
}

// Drives selection, `nybble info` and the tests. The last row takes every problem.
constexpr std::array kKernels = {
#ifdef NYBBLE_WITH_HOPPER
    wgmma<WgmmaShape::of(16)>("wgmma_16x128"),
    wgmma<WgmmaShape::of(32)>("wgmma_32x128"),
    wgmma<WgmmaShape::of(64)>("wgmma_64x128"),
    wgmma<WgmmaShape::of(96)>("wgmma_96x128"),
    wgmma<WgmmaShape::of(128)>("wgmma_128x128"),
    wgmma<WgmmaShape::of(160)>("wgmma_160x128"),
    wgmma<WgmmaShape::of(192)>("wgmma_192x128"),
    wgmma<WgmmaShape::of(256)>("wgmma_256x128"),
#endif
#ifdef NYBBLE_WITH_MMA
    skinny<kSkinny8>("skinny_8x32"),
    skinny<kSkinny16>("skinny_16x32"),
    skinny<kSkinny8Tall>("skinny_8x64"),
    mma<kMma64>("mma_64"),
    mma<kMma128>("mma_128"),
#endif
#ifdef NYBBLE_PLATFORM_HIP
    matrix<kMatrix16>("matrix_16x32"),
    matrix<kMatrix64>("matrix_64x128"),
#endif
    Kernel{"fma", {}, {}, {}, {launch_fma, launch_fma, launch_fma, launch_fma, launch_fma}},
};

std::uintptr_t address_of(const Rows& rows) { return reinterpret_cast<std::uintptr_t>(rows.data); }

/// The tensor-core kernels read activations in chunks of 16 bytes, and most of them in whole tiles.
std::shared_ptr<void> align_activations(Problem& p, bool whole_tiles, const Stream& stream) {
  const int64_t cols = p.w.quantized.cols;
  const int64_t stride = round_up(cols, kTileCols);
  const bool pads = whole_tiles && stride != cols;
  if (p.tokens == 1) p.x.stride = stride;
  if (!pads && address_of(p.x) % 16 == 0 && p.x.stride % 8 == 0 &&
      p.x.stride <= std::numeric_limits<int>::max())
    return {};
  std::shared_ptr<void> memory =
      pads ? stream.zeroed_scratch(p.tokens * stride * 2) : stream.scratch(p.tokens * stride * 2);
  copy(Tensor(p.x.data, p.x.dtype, {p.tokens, cols}, {}, {p.x.stride, 1}),
       Tensor(memory.get(), p.x.dtype, {p.tokens, cols}, {}, {stride, 1}), stream);
  p.x = {memory.get(), p.x.dtype, stride};
  return memory;
}

/// Naming the FP4 x FP4 kernel leaves the problems that it declines to selection.
detail::Overrides overrides_of(const Stream& stream) {
  detail::Overrides overrides = stream.context().overrides;
  if (overrides.kernel.empty()) return overrides;
  const std::optional<KernelInfo> native = blackwell::native_kernel(stream.gpu());
  if (native && native->name == overrides.kernel) overrides.kernel = {};
  return overrides;
}

}  // namespace

bool can_store_pairs(const Linear& p) {
  return p.w.quantized.rows % 2 == 0 && p.y.stride % 2 == 0 && address_of(p.y) % 4 == 0 &&
         p.y.stride <= std::numeric_limits<int>::max() && p.x_scale.rows_each == 0;
}

std::span<const Kernel> kernel_table() { return kKernels; }

std::vector<KernelInfo> linear_kernels(const Gpu& gpu) {
  std::vector<KernelInfo> kernels;
  for (const Kernel& kernel : kKernels) {
    if (kernel.runs_on(gpu)) kernels.push_back({std::string(kernel.name), gpu.proof});
  }
  if (const std::optional<KernelInfo> native = blackwell::native_kernel(gpu)) kernels.push_back(*native);
  return kernels;
}

void linear(const Linear& problem, const Stream& stream) {
  if (problem.tokens > kMaxTokens || problem.w.quantized.total_rows() > kMaxTokens) {
    fail("on a GPU, `x` and `w` may have up to 2^30 rows, but they have {} and {}; multiply them in pieces",
         problem.tokens, problem.w.quantized.total_rows());
  }
  const QuantizedView& q = problem.w.quantized;
  const std::optional<DecodeConstants> constants =
      decode_constants(problem.w, problem.x.dtype, stream.gpu().code);
  Problem p{problem, constants ? TileLayout(q) : TileLayout(), constants.value_or(DecodeConstants{})};
  const Choice choice =
      choose(problem, p.layout, constants ? std::optional(constants->decoding) : std::nullopt, stream.gpu(),
             overrides_of(stream));
  p.schedule = choice.schedule;
  p.weights_read_once = p.tokens <= p.schedule.tile_tokens;

  const std::shared_ptr<void> aligned =
      choice.kernel != &kKernels.back() ? align_activations(p, !choice.kernel->wgmma, stream) : nullptr;
  std::shared_ptr<void> parts;
  if (p.schedule.split > 1 && !choice.kernel->wgmma) {
    p.split_stride = p.tokens * q.rows;
    parts = stream.scratch(p.schedule.split * p.split_stride * size_of(DType::kFloat32));
    p.y = {parts.get(), DType::kFloat32, q.rows};
  }
  p.stores_pairs = p.y.dtype == p.x.dtype && can_store_pairs(p);
  choice.kernel->launchers.at(static_cast<size_t>(p.constants.decoding))(p, choice.launch, stream);
  if (parts) sum_splits(problem, static_cast<const float*>(parts.get()), p.schedule.split, stream);
}

}  // namespace nybble::gpu
