// The gradient of grouped_linear's input: chooses its kernel.

#include "gpu/training/input_gradient.hpp"

#include "core/fail.hpp"
#include "gpu/linear/planning.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

/// Returns the kernel's name.
std::string_view launch_fastest(Problem& p, const Stream& stream) {
  const Rows& dy = p.x.values;
  const bool is_in_chunks = dy.dtype != DType::kFloat32 && p.w.quantized.rows % 8 == 0 &&
                            dy.stride % 8 == 0 && reinterpret_cast<std::uintptr_t>(dy.data) % 16 == 0 &&
                            p.w.quantized.cols % 2 == 0;
#if defined(NYBBLE_PLATFORM_HIP)
  if (is_in_chunks && has_matrix_instructions(stream.gpu().code)) {
    gradient_on_matrix_cores(p, stream);
    return "matrix";
  }
#elif defined(NYBBLE_WITH_MMA)
  // These sums run across rows, so none can be left out.
  if (is_in_chunks && Request{p, stream.gpu(), stream.context().overrides}.suits_tensor_cores() &&
      p.w.hints.fit(dy.dtype) <= Fit::kRaisedRows) {
    p.find_facts(dy.dtype);
    // A captured graph may later meet a weight that the tensor cores cannot take. So both kernels are
    // launched, and the weight's Summary tells them which is to work.
    gradient_on_tensor_cores(p, stream);
    gradient_in_float32(p, stream);
    return "mma";
  }
#endif
  stream.report_slow_path(
      is_in_chunks ? "the gradient of grouped_linear runs without tensor cores, which cannot take its weight "
                     "in that type"
                   : "the gradient of grouped_linear runs without tensor cores, which need 16-bit gradients "
                     "in aligned rows of a multiple of 8");
  gradient_in_float32(p, stream);
  return "fma";
}

}  // namespace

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
  const std::string_view kernel = launch_fastest(p, stream);
  if (std::string* chosen = stream.context().overrides.chosen) *chosen = kernel;
}

}  // namespace nybble::gpu
