// One pass that gathers a token, normalizes it and rounds it. A block has a token, and a thread some steps of
// it, which it keeps in registers while the block finds the scale.

#include "gpu/eight.hpp"
#include "gpu/linear/rounding.hpp"

namespace nybble::gpu {
namespace {

template <class T>
struct RoundInput {
  static constexpr int kThreads = 1024;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStepCols = 16;
  static constexpr int kHeld = 2;  // steps. Those of a longer row are read again.
  static constexpr int kSharedBytes = 2 * kWaveSize * sizeof(float);

  Rows x;
  int cols;
  const int32_t* sources;
  Norm norm;
  Rows codes;
  float* scales;

  struct Step {
    Chunk halves[2];
  };

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    wait_for_predecessor();
    const void* row =
        &at<uint16_t>(x.data, (sources != nullptr ? sources[block_index()] : block_index()) * x.stride * 2);
    Step held[kHeld];
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) held[i] = load(row, col_of(i));

    float norm_scale = 1;
    if (norm.exists()) {
      float squares = 0;
      for_each_step(
          held, [&](int col) { return load(row, col); },
          [&](const Step& step, int /*col*/) {
            squares += Eight<T>::of(step.halves[0]).squares() + Eight<T>::of(step.halves[1]).squares();
          });
      squares = over_block(0, squares, [](float part) { return wave_sum(part); });
      norm_scale = inverse_root(squares / static_cast<float>(cols) + norm.epsilon);
      NYBBLE_UNROLL
      for (int i = 0; i < kHeld; ++i) held[i] = normalized(held[i], col_of(i), norm_scale);
    }
    const auto read = [&](int col) {
      return norm.exists() ? normalized(load(row, col), col, norm_scale) : load(row, col);
    };

    uint32_t most = 0;
    for_each_step(held, read, [&](const Step& step, int /*col*/) {
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) most = max_halves(most, step.halves[i / 4].word[i % 4] & 0x7FFF7FFF);
    });
    most = over_block(1, greater(most & 0xFFFF, most >> 16), [](uint32_t part) { return wave_max(part); });

    constexpr float kLeastMagnitude = 0x1p-110F;  // keeps the factor finite
    const float magnitude = maximum(widen<T>(most, Half::kLow), kLeastMagnitude);
    const float top = codes.dtype == DType::kInt8 ? 127 : E4M3::kMax;
    const float factor = top / magnitude;
    if (thread_index() == 0) scales[block_index()] = is_finite(magnitude) ? magnitude / top : kNan;
    for_each_step(held, read, [&](const Step& step, int col) {
      const Chunk bytes = transposed_in_quad(encode(step, factor));
      if (col < codes.stride) at<Chunk>(codes.data, block_index() * codes.stride + col) = bytes;
    });
  }

  static NYBBLE_DEVICE int col_of(int i) {
    return static_cast<int>(i * block_threads() + thread_index()) * kStepCols;
  }

  /// A wave's lanes stay together, so `col` may lie past the end.
  template <class Read, class Body>
  NYBBLE_DEVICE void for_each_step(const Step (&held)[kHeld], Read&& read, Body&& body) const {
    const auto exists = [&](int i) { return col_of(i) - lane_index() * kStepCols < codes.stride; };
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (exists(i)) body(held[i], col_of(i));
    }
    NYBBLE_NO_UNROLL
    for (int i = kHeld; exists(i); ++i) body(read(col_of(i)), col_of(i));
  }

  [[nodiscard]] NYBBLE_DEVICE Step load(const void* row, int col) const {
    const auto half = [&](int first) { return first < cols ? at<Chunk>(row, int64_t{first} * 2) : Chunk{}; };
    return {{half(col), half(col + 8)}};
  }

  [[nodiscard]] NYBBLE_DEVICE Step normalized(const Step& step, int col, float scale) const {
    const Step weights = load(norm.weight.data, col);
    const auto half = [&](int i) {
      return Eight<T>::of(step.halves[i]).times(scale, Eight<T>::of(weights.halves[i])).rounded();
    };
    return {{half(0), half(1)}};
  }

  /// `over_wave` of every thread's value. Each `use` has its own shared memory.
  template <class Value, class OverWave>
  static NYBBLE_DEVICE Value over_block(int use, Value value, OverWave over_wave) {
    Value* parts = &at<Value>(shared_memory()) + use * kWaveSize;
    value = over_wave(value);
    if (lane_index() == 0) parts[thread_index() / kWaveSize] = value;
    sync_block();
    return over_wave(lane_index() * kWaveSize < static_cast<int>(block_threads()) ? parts[lane_index()] : 0);
  }

  /// Word w has columns 2w + {0, 8, 1, 9}.
  [[nodiscard]] NYBBLE_DEVICE Chunk encode(const Step& step, float factor) const {
    const auto pack = [&](auto two) {
      const auto near = Eight<T>::of(step.halves[0]);
      const auto far = Eight<T>::of(step.halves[1]);
      const auto column = [&](int i) { return two(near.values[i] * factor, far.values[i] * factor); };
      Chunk words;
      NYBBLE_UNROLL
      for (int w = 0; w < 4; ++w) words.word[w] = permute_bytes(column(2 * w), column(2 * w + 1), 0x5410);
      return words;
    };
    if (codes.dtype != DType::kInt8) return pack([](float a, float b) { return saturate_two<E4M3>(a, b); });
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
    return pack(
        [](float a, float b) { return permute_bytes(bits_of(a + kRounder), bits_of(b + kRounder), 0x40); });
  }

  /// Word w of the quad's lane t becomes word t of its lane w.
  static NYBBLE_DEVICE Chunk transposed_in_quad(Chunk words) {
    NYBBLE_UNROLL
    for (int distance = 1; distance <= 2; distance *= 2) {
      const bool is_upper = (lane_index() & distance) != 0;
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        uint32_t& lower = words.word[i * (3 - distance)];
        uint32_t& upper = words.word[i * (3 - distance) + distance];
        const uint32_t received = shuffle_xor(is_upper ? lower : upper, distance);
        lower = is_upper ? received : lower;
        upper = is_upper ? upper : received;
      }
    }
    return words;
  }
};

template <class T>
void launch_rounding(const Problem& p, float* scales, const Stream& stream) {
  using Rounding = RoundInput<T>;
  const int64_t steps = p.rounded.codes.stride / Rounding::kStepCols;
  const int64_t threads =
      lesser<int64_t>(round_up(ceil_div(steps, Rounding::kHeld), kMinWaveSize), Rounding::kThreads);
  launch(Rounding{p.x.values, static_cast<int>(p.w.quantized.cols), p.sources, p.fusion->norm,
                  p.rounded.codes, scales},
         {.blocks = p.tokens,
          .shared_bytes = Rounding::kSharedBytes,
          .threads = static_cast<int>(threads),
          .overlaps = true},
         stream);
}

}  // namespace

bool may_round(const Request& request, Activations activations) {
  constexpr int64_t kMostExactTokens = 64;  // for each matrix: up to here, the tensor cores are not the limit
  const Problem& p = request.problem;
  const QuantizedView& w = p.w.quantized;
  if (p.activations != activations || !request.suits_tensor_cores() || w.cols == 0) return false;
  if (p.x.codes != nullptr || p.x.scale.data != nullptr || size_of(p.x.values.dtype) != 2) return false;
  if (p.tokens <= kMostExactTokens * request.busy_matrices && !request.is_forced()) return false;
  if (!p.w.hints.fits_bytes) return false;
  if (p.w.hints.fit(p.x.values.dtype) == Fit::kOddRows) return false;  // Their kernel reads `x` as it came.
  const FormatFacts facts = facts_of(w.format);
  if (facts.element == ElementKind::kE2M1) return true;  // Its scales enter with the codes.
  // Less its zero point, a code of eight bits would need nine.
  return !(facts.code_bits == 8 && w.has_zero_points) &&
         (w.block_cols >= w.cols || w.block_cols % kSpanCols == 0);
}

bool scales_once(const Problem& p) {
  constexpr int64_t kMostIntegerCols = 1 << 17;  // Longer rows could overflow their sums.
  const QuantizedView& w = p.w.quantized;
  const FormatFacts facts = facts_of(w.format);
  return facts.element == ElementKind::kE2M1 ||
         (facts.code_bits == 8 && w.block_cols >= w.cols &&
          (p.activations == Activations::kFp8 || w.cols <= kMostIntegerCols));
}

bool can_prepare_rounded(const Problem& p) {
  const Rows& weight = p.fusion->norm.weight;
  return p.fusion->visiting == Visiting::kNo &&
         (!p.fusion->norm.exists() ||
          (weight.dtype == p.x.values.dtype && is_aligned(weight.data, sizeof(Chunk)) &&
           p.w.quantized.cols % 8 == 0));
}

double rounding_cycles(const Request& request) {
  constexpr double kLatencyCycles = 4500;
  const Problem& p = request.problem;
  return kLatencyCycles +
         real(p.tokens * p.w.quantized.cols) * 3 / (kMemoryBytesPerCycle * request.gpu.multiprocessors);
}

std::shared_ptr<void> round_input(Problem& p, const Stream& stream) {
  const int64_t stride = round_up(p.w.quantized.cols, kSpanCols);
  std::shared_ptr<void> memory = stream.scratch(p.tokens * (stride + size_of(DType::kFloat32)));
  auto* scales = reinterpret_cast<float*>(static_cast<uint8_t*>(memory.get()) + p.tokens * stride);
  p.rounded = {{memory.get(), p.activations == Activations::kFp8 ? DType::kFloat8E4M3 : DType::kInt8, stride},
               scales};
  if (p.x.values.dtype == DType::kBFloat16)
    launch_rounding<BFloat16>(p, scales, stream);
  else
    launch_rounding<Float16>(p, scales, stream);
  p.sources = nullptr;
  return memory;
}

}  // namespace nybble::gpu
