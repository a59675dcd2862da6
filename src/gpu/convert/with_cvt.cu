// The portable kernels, with one step of each replaced by an instruction.

#include "gpu/blackwell/cvt.hpp"
#include "gpu/blackwell/opt_in.hpp"
#include "gpu/convert/dequantize_runs.hpp"
#include "gpu/convert/quantize_rows.hpp"
#include "gpu/convert/with_cvt.hpp"

namespace nybble::gpu::blackwell {
namespace {

/// The instruction's answer to NaN does not matter: a block that holds one gets codes of zero.
struct RoundByCvt {
  static NYBBLE_DEVICE SpanCodes<4> saturate(const float (&values)[kSpan]) {
    return {{saturate_eight(values), saturate_eight(values + 8)}};
  }
};

class ElementsByCvt {
 public:
  NYBBLE_DEVICE ElementsByCvt(uint32_t codes, const float* /*table*/) : pairs_(widen_eight(codes)) {}

  NYBBLE_DEVICE float operator[](int i) const {
    return widen<Float16>(pairs_.word[i / 2], static_cast<Half>(i % 2));
  }

 private:
  Chunk pairs_;
};

}  // namespace

bool try_quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Stream& stream) {
  if (rule == ScaleRule::kSearch || !has_opted_in(q.format, stream.gpu(), stream.context().overrides))
    return false;
  const SpanPlan plan(x, q);
  visit_fp4(q.format, [&]<class F>(F) {
    if (plan.is_plain())
      launch(QuantizeAlongRows<F, Path::kPlain, RoundByCvt>{plan.reader, plan.q, rule},
             {plan.blocks(Path::kPlain)}, stream);
    else
      launch(QuantizeAlongRows<F, Path::kAny, RoundByCvt>{plan.reader, plan.q, rule},
             {plan.blocks(Path::kAny)}, stream);
  });
  return true;
}

bool try_dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream) {
  if (!has_opted_in(w.quantized.format, stream.gpu(), stream.context().overrides)) return false;
  return visit_fp4(w.quantized.format,
                   [&]<class F>(F) { return try_dequantize_runs<F, ElementsByCvt>(w, out, dtype, stream); });
}

}  // namespace nybble::gpu::blackwell
