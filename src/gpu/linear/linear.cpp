// One multiply: choose a kernel, give it the activations in the form that it reads, and launch it.

#include "core/fail.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

/// Kernels count tokens in 32 bits.
constexpr int64_t kMaxTokens = int64_t{1} << 30;

std::uintptr_t address_of(const Rows& rows) { return reinterpret_cast<std::uintptr_t>(rows.data); }

/// The tensor-core kernels read activations in chunks of 16 bytes, and most of them in whole tiles.
std::shared_ptr<void> align_activations(Problem& p, bool whole_tiles, const Stream& stream) {
  const int64_t cols = p.w.quantized.cols;
  const int64_t stride = round_up(cols, kTileCols);
  const bool pads = whole_tiles && stride != cols;
  if (p.tokens == 1) p.x.values.stride = stride;
  if (!pads && address_of(p.x.values) % 16 == 0 && p.x.values.stride % 8 == 0 &&
      p.x.values.stride <= std::numeric_limits<int>::max())
    return {};
  std::shared_ptr<void> memory =
      pads ? stream.zeroed_scratch(p.tokens * stride * 2) : stream.scratch(p.tokens * stride * 2);
  copy(Tensor(p.x.values.data, p.x.values.dtype, {p.tokens, cols}, {}, {p.x.values.stride, 1}),
       Tensor(memory.get(), p.x.values.dtype, {p.tokens, cols}, {}, {stride, 1}), stream);
  p.x.values = {memory.get(), p.x.values.dtype, stride};
  return memory;
}

const Rescaling* rescaling_in_summary(const Problem& p) {
  const auto* summary = reinterpret_cast<const Summary*>(p.w.tiles + p.layout.summary_start);
  return p.x.values.dtype == DType::kBFloat16 ? &summary->for_bfloat16 : &summary->for_float16;
}

void launch_split_through_memory(const Kernel& kernel, const Plan& plan, const Problem& p,
                                 const Stream& stream) {
  const int64_t rows = p.w.quantized.rows;
  const std::shared_ptr<void> parts =
      stream.scratch(p.schedule.split * p.tokens * rows * size_of(DType::kFloat32));
  Problem partial = p;
  partial.x.scale = {};
  partial.ending = {.y = {parts.get(), DType::kFloat32, rows}};
  partial.split_stride = p.tokens * rows;
  kernel.launch(partial, plan, stream);
  sum_splits(p, static_cast<const float*>(parts.get()), stream);
}

}  // namespace

void linear(const Linear& problem, const Backend& backend, const Stream& stream) {
  const QuantizedView& q = problem.w.quantized;
  if (problem.tokens > kMaxTokens || q.total_rows() > kMaxTokens) {
    fail("on a GPU, `x` and `w` may have up to 2^30 rows, but they have {} and {}; multiply them in pieces",
         problem.tokens, q.total_rows());
  }
  Problem p{problem, problem.w.tiles != nullptr ? TileLayout(q) : TileLayout()};
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBits == 4) {
      static constexpr std::array kValues = nibble_values<F>();
      p.nibble_values = kValues;
    }
  });
  const detail::Overrides& overrides = stream.context().overrides;
  const auto [kernel, plan] = choose({p, stream.gpu(), overrides});
  if (overrides.chosen != nullptr) *overrides.chosen = kernel.name;
  p.schedule = plan.schedule;
  if (kernel.reads == Reads::kCodes) return kernel.launch(p, plan, stream);

  const std::shared_ptr<void> decoded = backend.decode_input(p.x, stream.call());
  std::shared_ptr<void> aligned;
  if (kernel.reads != Reads::kAnyValues) {
    aligned = align_activations(p, kernel.reads == Reads::kPaddedValues, stream);
    p.rescaling = rescaling_in_summary(p);
  }
  p.weights_read_once = p.tokens <= p.schedule.tile_tokens;
  if (p.schedule.split > 1 && !kernel.splits_in_clusters)
    return launch_split_through_memory(kernel, plan, p, stream);
  p.stores_pairs = p.ending.y.dtype == p.x.values.dtype && p.has_paired_rows();
  kernel.launch(p, plan, stream);
}

}  // namespace nybble::gpu
