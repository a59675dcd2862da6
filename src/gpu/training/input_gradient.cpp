// The gradient of grouped_linear's input: chooses its kernel.

#include "gpu/training/input_gradient.hpp"

#include "core/fail.hpp"
#include "gpu/linear/planning.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {

Schedule gradient_schedule(const Problem& p, int tile_cols, int tile_tokens) {
  // Each expert, and the tokens that none has, can add one tile that is not full.
  const int64_t token_tiles = lesser(p.tokens, p.tokens / tile_tokens + p.w.quantized.matrices + 1);
  const int64_t col_tiles = ceil_div(p.w.quantized.cols, tile_cols);
  if (greater(p.tokens, p.w.quantized.total_rows()) > 1 << 30 || token_tiles * col_tiles > 1 << 30)
    fail("the gradient of {} tokens is too large for one launch; multiply in pieces", p.tokens);
  return {.tile_rows = tile_cols,
          .tile_tokens = tile_tokens,
          .row_tiles = static_cast<uint32_t>(col_tiles),
          .token_tiles = static_cast<uint32_t>(token_tiles),
          .band = static_cast<uint32_t>(col_tiles)};
}

void input_gradient(const InputGradient& problem, const Stream& stream) {
  Problem p =
      problem_of({problem.w, problem.tokens, {problem.of_output}, problem.groups, {.y = problem.of_input}});
  const detail::Overrides& overrides = stream.context().overrides;
#ifdef NYBBLE_WITH_MMA
  // A captured graph may later meet a weight that the tensor cores cannot take. So both kernels are launched,
  // and the weight's Summary tells them which is to work.
  if (overrides.kernel != "fma" && Request{p, stream.gpu(), overrides}.suits_tensor_cores()) {
    p.rescaling = p.rescaling_for(p.x.values.dtype);
    if (!try_gradient_on_tensor_cores(p, stream)) p.rescaling = nullptr;
  }
#endif
  if (overrides.chosen != nullptr) *overrides.chosen = p.rescaling != nullptr ? "mma" : "fma";
  gradient_in_float32(p, stream);
}

}  // namespace nybble::gpu
