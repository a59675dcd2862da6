// Why a multiply is not as quick as an ordinary one, in words for its caller.

#include "core/fail.hpp"
#include "gpu/linear/inputs.hpp"

namespace nybble::gpu {
namespace {

std::string cause_of_general_kernel(const Problem& p, const Gpu& gpu) {
  const QuantizedView& w = p.w.quantized;
  const std::string_view format = name_of(w.format);
#ifdef NYBBLE_WITH_MMA
  constexpr int kLeastBlockCols = kTileCols / 2;
#else
  constexpr int kLeastBlockCols = kTileCols;
  if (!has_matrix_instructions(gpu.code)) return text("{} has none that nybble can use", gpu.name);
#endif
  if (is_turing(gpu.code) && (p.x.codes != nullptr || p.x.values.dtype != DType::kFloat16))
    return text("those of {} take only float16; use that type for `x`, for the model and for autocast",
                gpu.name);
  if (p.w.tiles == nullptr && blocking_of(w.format) == Blocking::kFlat)
    return text("a weight in {} has {} columns; pad them to a multiple of 16", format, w.cols);
  if (p.w.tiles == nullptr || (p.halves_tiles() && kLeastBlockCols == kTileCols))
    return text("a weight in {} has blocks {} wide; use a power of two from {} up", format, w.block_cols,
                kLeastBlockCols);
  if (p.narrow_type() == DType::kFloat32 && facts_of(w.format).rounds_weights())
    return text(
        "they would round a weight in {} to fewer bits than a float32 `x` has; pass bfloat16 or float16",
        format);
  return text("many rows of a weight in {} have scales that are invalid, or too far apart for {}", format,
              p.narrow_type() == DType::kFloat16 ? "float16" : "bfloat16");
}

/// See input_blocks.hpp.
std::string_view why_not_in_blocks(const Problem& p, const Gpu& gpu) {
  if (!gpu.has_wgmma || !has_elements_apart(p.x.codes)) return "";
  if (p.groups.exist()) return ", and experts cannot apply those to their sums";
  return p.x_blocks.exist() ? ", and applying those to the sums pays only for more tokens"
                            : ", and only blocks of a power of two from 64 up can be applied to the sums";
}

}  // namespace

void report_if_slow(const Problem& p, const Kernel& kernel, const Stream& stream) {
  constexpr int kFewTokens = 5;  // Their terms fit one tile of a kernel that keeps weights.
  if (kernel.reads == Reads::kCodes || p.w.quantized.cols == 0) return;
  if (kernel.reads == Reads::kAnyValues) {
    stream.report_slow_path("a multiply runs 10 to 50 times slower, without tensor cores: " +
                            cause_of_general_kernel(p, stream.gpu()));
  } else if (p.keeps_weights) {
    if (p.tokens > kFewTokens || p.layout.blocks_per_tile > 1 ||
        facts_of(p.w.quantized.format).has_code_book()) {
      stream.report_slow_path(
          text("a multiply runs several times slower, so as not to round a weight in {} beside a {} `x`; "
               "pass bfloat16",
               name_of(p.w.quantized.format), name_of(p.x.values.dtype)));
    }
  } else if (p.terms.count > 1 && p.x.codes != nullptr) {
    stream.report_slow_path(
        text("a multiply does {} times the arithmetic: `x` is {} with several scales for each token, which "
             "bfloat16 cannot hold{}; give it one for each, or use nvfp4 or an MX format",
             p.terms.count, name_of(p.x.codes->format), why_not_in_blocks(p, stream.gpu())));
  } else if (p.terms.count > 1 && p.x.values.dtype == DType::kFloat16) {
    stream.report_slow_path(text(
        "a multiply does twice the arithmetic: many rows of a weight in {} have scales too far apart for "
        "float16; pass a bfloat16 `x`",
        name_of(p.w.quantized.format)));
  } else if (p.terms.count > 1 && facts_of(p.w.quantized.format).rounds_weights()) {
    // Any other float32 `x` would have kept the weights.
    stream.report_slow_path(text(
        "a multiply does {} times the arithmetic: a quantized `x` is decoded to float32 for a weight with "
        "act-order; pass bfloat16 or float16",
        p.terms.count));
  }
}

}  // namespace nybble::gpu
