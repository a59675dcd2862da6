// The encoders. Each is a few passes over a run of floats in the first-level cache, and most passes are plain
// loops over the formats' own scalar functions, which the compiler vectorizes. So the arithmetic is written
// once, and is bit-exact by construction.

#include <algorithm>

#include "cpu/kernels/convert.hpp"
#include "formats/search.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

constexpr int kMaxBlocks = kMaxRun / Nvfp4::kBlockSize;

template <class T, int kCount = kMaxRun>
struct alignas(64) Buffer : std::array<T, kCount> {};

/// to[i] = value(i). Everything that `value` calls is inlined, or the loop would stay scalar.
template <class T, class Value>
__attribute__((flatten, noinline)) void generate(T* __restrict to, int count, Value value) {
  for (int i = 0; i < count; ++i) to[i] = static_cast<T>(value(i));
}

/// Reduces each block by a balanced tree: of adjacent vectors, then of adjacent lanes. The results, and
/// everything on the way to them, overwrite `terms`.
template <class Vector, class T, class Combine>
const T* fold_blocks(Buffer<T, 2 * kMaxRun>& terms, int count, int block, Combine combine) {
  T* level = terms.data();
  for (; block > kLanes; block /= 2) {
    count /= 2;
    for (int i = 0; i < count; i += kLanes) {
      store(level + i, combine(load<Vector>(level + 2 * i), load<Vector>(level + 2 * i + kLanes)));
    }
  }
  for (; block > 1; block /= 2) {
    const T* below = level;
    level += count;
    generate(level, count /= 2, [=](int i) { return combine(below[2 * i], below[2 * i + 1]); });
  }
  return level;
}

/// Gives each lane a stretch of its block, so that the tree of `fold_blocks` joins adjacent values.
void deal_to_lanes(const float* values, int count, int block, float* to) {
  const int stretch = block / kLanes;
  for (int start = 0; start < count; start += block) {
    for (int i = 0; i < stretch; ++i) {
      NYBBLE_UNROLLED(lane, kLanes) to[start + i * kLanes + lane] = values[start + lane * stretch + i];
    }
  }
}

void round_all(float* values, int count, DType dtype) {
  if (dtype == DType::kFloat32) return;
  Buffer<uint16_t> narrow;
  store_floats(values, count, narrow.data(), dtype);
  load_floats(narrow.data(), dtype, count, values);
}

/// Source::at of each.
void read(const Source& x, Run run, float* to) {
  const auto load_from = [&](const void* rows, int64_t stride, float* values) {
    const int64_t offset = (run.row * stride + run.col) * (x.dtype == DType::kFloat32 ? 4 : 2);
    load_floats(static_cast<const uint8_t*>(rows) + offset, x.dtype, run.count, values);
  };
  if (x.up == nullptr) return load_from(x.values, x.stride, to);
  Buffer<float> gate;
  Buffer<float> up;
  load_from(x.values, x.stride, gate.data());
  load_from(x.up, x.up_stride, up.data());
  generate(to, run.count, [&](int i) { return silu_mul(gate[i], up[i]); });
  round_all(to, run.count, x.dtype);
}

/// Writes the entry of `by_rank` for the code book's nearest value to each of `vector_at(i)`.
template <class VectorAt>
void snap_to_book(float* to, int count, const CodeBook<16>& book, const float* by_rank, VectorAt vector_at) {
  // Three comparisons find a value's quarter of the book, and three more its place within that.
  float bounds[4][4];
  NYBBLE_UNROLLED(rank, 16) bounds[rank % 4][rank / 4] = book.bounds[rank];
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = vector_at(i);
    Words quarter{};
    NYBBLE_UNROLLED(j, 3) quarter -= reinterpret_cast<Words>(value > bounds[3][j]);
    Words rank = quarter * 4;
    NYBBLE_UNROLLED(j, 3) rank -= reinterpret_cast<Words>(value > lookup_of_4(bounds[j], quarter));
    store(to + i, lookup(by_rank, rank));
  }
}

template <class F>
constexpr auto by_rank(bool values) {
  std::array<float, 16> table{};
  for (int rank = 0; rank < 16; ++rank) {
    const uint8_t code = F::book().code_of_rank[rank];
    table[rank] = values ? F::book().values[code] : static_cast<float>(code);
  }
  return table;
}

/// Encodes one run of a format whose blocks are one-dimensional.
template <class F>
class BlockEncoder {
 public:
  BlockEncoder(const Source& x, const QuantizedView& q, Run run)
      : q_(q),
        run_(run),
        block_(static_cast<int>(q.block_cols)),
        blocks_(ceil_div(run.count, block_)),
        padded_(blocks_ * block_),
        short_block_(kFlat && padded_ != run.count ? blocks_ - 1 : -1),
        global_(q.global.at(run.row)) {
    for (int done = 0; done < run.count; ++run.row, run.col = 0) {
      const auto count = static_cast<int>(lesser<int64_t>(run.count - done, q.cols - run.col));
      read(x, {run.row, run.col, count}, &values_[done]);
      done += count;
    }
    std::fill(values_.data() + run.count, values_.data() + padded_, 0.0F);
  }

  void encode(ScaleRule rule) {
    choose_scales(rule);
    if constexpr (search::Searchable<F>) {
      if (rule == ScaleRule::kSearch) search_scales();
    }
    write_scales();
    write_codes();
  }

 private:
  static constexpr bool kFlat = F::kBlocking == Blocking::kFlat;
  static_assert(kFlat ? HasCodeBook<F> : HasMinifloatCodes<F> && F::facts().has_byte_scales(),
                "other formats need their own way to scales and codes");
  using Scale = search::Scale<F>;

  /// Whether all of a block's codes are those of zero, whatever its values.
  [[nodiscard]] bool is_blank(int b) const {
    if constexpr (kFlat) {
      return !is_finite(scales_[b]);
    } else {
      return scales_[b] == F::Scale::kNanCode || (!HasExponentScales<F> && absmax_[b] == 0);
    }
  }

  /// Gives each value its block's `value(b)`.
  template <class Value>
  void spread(Buffer<float>& to, Value value) const {
    Buffer<float, kMaxBlocks> by_block;
    generate(by_block.data(), blocks_, value);
    const int block = kFlat ? block_ : F::kBlockSize;
    for (int b = 0, blocks = blocks_; b < blocks; ++b) {
      for (int i = 0; i < block; i += kLanes) store(&to[b * block + i], splat(by_block[b]));
    }
  }

  void choose_scales(ScaleRule rule) {
    Buffer<uint32_t, 2 * kMaxRun> magnitudes;
    generate(magnitudes.data(), padded_, [this](int i) { return magnitude_bits(values_[i]); });
    const uint32_t* most =
        fold_blocks<Words>(magnitudes, padded_, block_, [](auto a, auto b) { return a < b ? b : a; });
    std::memcpy(absmax_.data(), most, static_cast<size_t>(blocks_) * sizeof(float));
    const Global global = global_;
    const int short_block = short_block_;
    generate(scales_.data(), blocks_, [=, this](int b) {
      if constexpr (kFlat) {
        return F::scale_for(absmax_[b], b == short_block);
      } else if constexpr (HasExponentScales<F>) {
        return F::scale_for(absmax_[b], rule);
      } else {
        return F::scale_for(absmax_[b], global);
      }
    });
  }

  /// search::best_scale, for all blocks side by side.
  void search_scales() {
    Buffer<float> dealt;
    Buffer<float> units;
    Buffer<float, 2 * kMaxRun> terms;
    deal_to_lanes(values_.data(), padded_, block_, dealt.data());
    spread(units, [this](int b) { return search::error_unit(absmax_[b]); });
    const auto errors_under = [&](const Scale* scales) {
      spread(steps_, [scales, global = global_](int b) { return search::step<F>(scales[b], global); });

      const auto write_terms = [&](auto element) {
        generate(terms.data(), padded_,
                 [&](int i) { return search::squared_error(dealt[i], element(i), steps_[i], units[i]); });
      };
      if constexpr (kFlat) {
        static constexpr auto kValues = by_rank<F>(true);
        Buffer<float> elements;
        spread(elements, [scales](int b) { return F::inverse(scales[b]); });
        snap_to_book(elements.data(), padded_, F::book(), kValues.data(), [&](int i) NYBBLE_INLINE {
          return load<Floats>(&dealt[i]) * load<Floats>(&elements[i]);
        });
        write_terms([&](int i) { return elements[i]; });
      } else {
        write_terms([&](int i) {
          return search::nearest<typename F::Element>(search::quotient<F>(dealt[i], steps_[i]));
        });
      }
      return fold_blocks<Floats>(terms, padded_, block_, [](auto a, auto b) { return a + b; });
    };

    Buffer<search::Choice<Scale>, kMaxBlocks> choices;
    const float* errors = errors_under(scales_.data());
    for (int b = 0; b < blocks_; ++b) choices[b] = search::Choice<Scale>::first(scales_[b], errors[b]);
    for (int index = 0; index < search::kRivals<F>; ++index) {
      Buffer<Scale, kMaxBlocks> rivals;
      generate(rivals.data(), blocks_, [this, index](int b) { return search::rival<F>(scales_[b], index); });
      errors = errors_under(rivals.data());
      for (int b = 0; b < blocks_; ++b) choices[b].consider(rivals[b], errors[b]);
    }
    for (int b = 0; b < blocks_; ++b) {
      if (!is_blank(b) && absmax_[b] != 0 && b != short_block_) scales_[b] = choices[b].scale;
    }
  }

  void write_scales() const {
    const int64_t first = q_.scale_index<F>(run_.row, run_.col);
    auto* scales = static_cast<std::conditional_t<kFlat, float, uint8_t>*>(q_.scales);
    if (!q_.swizzled) return generate(scales + first, blocks_, [this](int b) { return scales_[b]; });
    for (int b = 0; b < blocks_; ++b) {
      scales[q_.scale_index<F>(run_.row, run_.col + int64_t{b} * block_)] = static_cast<uint8_t>(scales_[b]);
    }
  }

  /// A code for each value, in a byte of its own.
  void find_codes(uint8_t* codes) {
    if constexpr (kFlat) {
      Buffer<float> normalized;
      spread(steps_, [this](int b) { return F::inverse(scales_[b]); });
      generate(normalized.data(), padded_, [this](int i) { return values_[i] * steps_[i]; });
      for (int b = 0; b < blocks_; ++b) {
        if (b != short_block_ && !is_blank(b)) continue;
        for (int i = b * block_; i < (b + 1) * block_; ++i) {
          normalized[i] = is_blank(b) ? 0 : F::normalize(values_[i], scales_[b], true);
        }
      }
      if constexpr (F::kBits == 4) {
        static constexpr auto kCodes = by_rank<F>(false);
        snap_to_book(normalized.data(), padded_, F::book(), kCodes.data(),
                     [&](int i) NYBBLE_INLINE { return load<Floats>(&normalized[i]); });
        generate(codes, padded_, [&](int i) { return static_cast<int>(normalized[i]); });
      } else {
        generate(codes, padded_, [&](int i) { return F::book().nearest(normalized[i]); });
      }
    } else {
      if constexpr (HasExponentScales<F>) {
        spread(steps_, [this](int b) { return F::inverse(scales_[b]); });
        generate(codes, padded_, [this](int i) { return F::encode(values_[i] * steps_[i]); });
      } else {
        spread(steps_, [this, global = global_](int b) { return F::step(scales_[b], global); });
        generate(codes, padded_, [this](int i) { return F::encode(values_[i] / steps_[i]); });
      }
      for (int b = 0; b < blocks_; ++b) {
        if (is_blank(b)) std::fill_n(codes + b * F::kBlockSize, F::kBlockSize, 0);
      }
      std::fill(codes + run_.count, codes + padded_, 0);
    }
  }

  void write_codes() {
    Buffer<uint8_t> codes;
    find_codes(codes.data());
    const int count = kFlat ? run_.count : padded_;
    uint8_t* to = q_.codes + (run_.row * q_.code_cols<F>() + run_.col) * F::kBits / 8;
    if constexpr (F::kBits == 8) {
      std::memcpy(to, codes.data(), static_cast<size_t>(count));
    } else {
      generate(to, ceil_div(count, 2), [&](int i) {
        return F::facts().high_nibble_first ? codes[2 * i] << 4 | codes[2 * i + 1]
                                            : codes[2 * i] | codes[2 * i + 1] << 4;
      });
    }
  }

  const QuantizedView& q_;
  Run run_;
  int block_;
  int blocks_;
  int padded_;       ///< The count of values, with zeros up to a whole block.
  int short_block_;  ///< A flat format's short last block, or -1.
  Global global_;
  Buffer<float> values_;
  Buffer<float> steps_;  ///< Each value's step, or its inverse.
  Buffer<float, kMaxBlocks> absmax_;
  Buffer<Scale, kMaxBlocks> scales_;
};

void encode_blocks(const Source& x, const QuantizedView& q, ScaleRule rule, Run run) {
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBlocking != Blocking::kRectangles)
      BlockEncoder<F>(x, q, run).encode(rule);
    else
      static_assert(std::is_same_v<F, Fp8> || HasIntegerCodes<F>, "other rectangles have no encoder");
  });
}

void encode_fp8(const Source& x, const QuantizedView& q, float scale, Run run) {
  Buffer<float> values;
  read(x, run, values.data());
  const auto encode_from = [&]<DType kDType>() {
    generate(q.codes + run.row * q.cols + run.col, run.count,
             [&values, scale](int i) { return Fp8::encode(values[i], scale, kDType); });
  };
  if (x.dtype == DType::kFloat32) encode_from.operator()<DType::kFloat32>();
  if (x.dtype == DType::kFloat16) encode_from.operator()<DType::kFloat16>();
  if (x.dtype == DType::kBFloat16) encode_from.operator()<DType::kBFloat16>();
}

uint32_t largest(const Source& x, Run run, bool skip_non_finite) {
  Buffer<float> values;
  read(x, run, values.data());
  const uint32_t limit = skip_non_finite ? kInfinityBits : ~0U;
  uint32_t most = 0;
  for (int i = 0; i < run.count; ++i) {
    const uint32_t bits = magnitude_bits(values[i]);
    most = greater(most, bits & (bits < limit ? ~0U : 0U));
  }
  return most;
}

affine::Extremes extremes(const float* values, int count) {
  // As signed integers the largest bits are those of the largest positive value; as unsigned ones, of the
  // most negative.
  constexpr uint32_t kSign = 0x80000000;
  int32_t above = 0;
  uint32_t below = kSign;
  for (int i = 0; i < count; ++i) {
    above = greater(above, static_cast<int32_t>(bits_of(values[i])));
    below = greater(below, bits_of(values[i]));
  }
  return {below - kSign, static_cast<uint32_t>(above)};
}

template <class F>
__attribute__((flatten)) uint64_t sum_errors(const float* values, int count, affine::Encoder<F> encoder,
                                             affine::Fit fit, float unit) {
  uint64_t total = 0;
  for (int start = 0; start < count; start += affine::kMaxErrorTerms) {
    const int end = lesser(start + affine::kMaxErrorTerms, count);
    uint32_t sum = 0;
    for (int i = start; i < end; ++i) sum += encoder.error(values[i], values[i] / fit.scale, fit, unit);
    total += sum;
  }
  return total;
}

uint64_t integer_error(const float* values, int count, const QuantizedView& q, DType dtype, affine::Fit fit,
                       float unit) {
  return visit_integers(q.format,
                        [&]<class F>(F) { return sum_errors<F>(values, count, {q, dtype}, fit, unit); });
}

void encode_integers(const float* values, Run run, const QuantizedView& q, DType dtype, affine::Fit fit) {
  visit_integers(q.format, [&]<class F>(F) {
    const affine::Encoder<F> encoder(q, dtype);
    uint8_t* to = q.codes + (run.row * q.code_cols<F>() + run.col) * F::kBits / 8;
    Buffer<uint8_t, kMaxRun + 1> nibbles;
    uint8_t* codes = F::kBits == 8 ? to : nibbles.data();
    if (fit.is_blank())
      std::fill_n(codes, run.count, static_cast<uint8_t>(encoder.code(0, fit.zero)));
    else
      generate(codes, run.count, [=](int i) { return encoder.code(values[i] / fit.scale, fit.zero); });
    if constexpr (F::kBits == 4) {
      codes[run.count] = 0;
      generate(to, ceil_div(run.count, 2), [=](int i) { return codes[2 * i] | codes[2 * i + 1] << 4; });
    }
  });
}

bool any_exceeds(const float* values, int count, float limit) {
  uint32_t signs = 0;
  for (int i = 0; i < count; ++i) signs |= bits_of(limit) - magnitude_bits(values[i]);
  return signs >> 31 != 0;
}

}  // namespace

extern const Codec kCodec = {load_floats, store_floats,  decode,         any_exceeds,
                             largest,     encode_blocks, encode_fp8,     read,
                             extremes,    integer_error, encode_integers};

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
