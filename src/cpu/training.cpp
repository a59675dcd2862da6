#include "cpu/training.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/fail.hpp"

namespace nybble::cpu {
namespace {

class CpuTraining final : public Training {
 public:
  void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
              const Call& call) const override {
    cpu::update(parameters, hyperparameters, call);
  }

  void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype,
                       const Call& call) const override {
    cpu::dequantize_rows(w, range, out, dtype, call);
  }

  void look_up_rows(const LookUp& problem, const Call& call) const override {
    cpu::look_up_rows(problem, call);
  }

  void input_gradient(const InputGradient& /*problem*/, const Call& /*call*/) const override {
    fail("the CPU has no kernel for the experts' gradient; multiply by each expert's dequantize_rows");
  }

  void search_scales(const calibration::ScaleSearch& problem, const Call& call) const override {
    cpu::search_scales(problem, call);
  }

  void round_with_feedback(const calibration::Feedback& problem, const Call& call) const override {
    cpu::round_with_feedback(problem, call);
  }
};

}  // namespace

/// Tiles are decoded a strip at a time, so the rows are taken in order, and each strip only once.
void look_up_rows(const LookUp& problem, const Call& call) {
  constexpr int64_t kStrip = RowRange::kMultiple;
  const QuantizedView& q = problem.w.quantized;
  const int64_t row_bytes = q.cols * size_of(problem.dtype);
  const std::shared_ptr<void> strip = cpu_backend().scratch(kStrip * row_bytes, call);
  std::vector<int64_t> order(problem.count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t i) { return problem.index[i]; });
  RowRange decoded;
  for (const int64_t i : order) {
    const int64_t row = problem.index[i];
    if (row < 0 || row >= q.rows) fail("token {} is out of range: the embeddings have {} rows", row, q.rows);
    if (row >= decoded.end) {
      decoded.begin = row - row % kStrip;
      decoded.end = std::min(decoded.begin + kStrip, q.rows);
      dequantize_rows(problem.w, decoded, strip.get(), problem.dtype, call);
    }
    std::memcpy(static_cast<uint8_t*>(problem.out) + i * row_bytes,
                static_cast<uint8_t*>(strip.get()) + (row - decoded.begin) * row_bytes, row_bytes);
  }
}

const Training& training() {
  static const CpuTraining instance;
  return instance;
}

}  // namespace nybble::cpu
