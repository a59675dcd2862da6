// To and from float32: the floating types, and row-major codes.

#include "cpu/kernels/convert.hpp"

#include "cpu/kernels/elements.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

constexpr std::array<float, 256> kE4M3Values = [] {
  std::array<float, 256> values{};
  for (uint32_t code = 0; code < 256; ++code) values[code] = E4M3::decode(code);
  return values;
}();

/// One nibble for each lane, in its low bits.
template <bool kHighFirst>
NYBBLE_INLINE inline Words spread_nibbles(const uint8_t* codes) {
  static constexpr uint32_t kLane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto lane = load<Words>(kLane);
  Words words = splat(uint32_t{load<std::conditional_t<kLanes == 4, uint16_t, uint32_t>>(codes)});
  if constexpr (kLanes == 16) words = lane < 8 ? words : splat(load<uint32_t>(codes + 4));
  return words >> ((lane % 8 ^ (kHighFirst ? 1U : 0U)) * 4);
}

/// The elements of one format, by the index of their codes.
template <class F>
struct Elements {
  static constexpr int kPerByte = 8 / F::kBits;

  const QuantizedView q;
  const float* table = F::kBits == 4 ? nibble_values_of(q.format) : q.code_book;

  [[nodiscard]] float one(int64_t index) const {
    if constexpr (F::kBits == 4 || HasCodeBook<F>) {
      return table[q.code<F>(index)];
    } else if constexpr (HasIntegerCodes<F>) {
      return static_cast<float>(F::decode(q.code<F>(index)));
    } else {
      return F::Element::decode(q.code<F>(index));
    }
  }

  /// From the start of a byte.
  [[nodiscard]] NYBBLE_INLINE Floats vector(int64_t index) const {
    if constexpr (F::kBits == 4) {
      return lookup(table, spread_nibbles<F::facts().high_nibble_first>(q.codes + (index >> 1)));
    } else if constexpr (HasIntegerCodes<F>) {
      return from_signed_bytes(q.codes + index);
    } else if constexpr (HasCodeBook<F>) {
      Floats values{};
      for (int i = 0; i < kLanes; ++i) values[i] = one(index + i);
      return values;
    } else {
      return decode_bytes<typename F::Element>(q.codes + index);
    }
  }

  NYBBLE_INLINE void scale(int64_t index, int count, float step, float* to, float zero = 0) const {
    const auto scaled = [=](auto elements) NYBBLE_INLINE {
      return (HasIntegerCodes<F> ? elements - zero : elements) * step;
    };
    int i = 0;
    if (index % kPerByte != 0) to[i++] = scaled(one(index));
    for (; i + kLanes <= count; i += kLanes) store(to + i, scaled(vector(index + i)));
    for (; i < count; ++i) to[i] = scaled(one(index + i));
  }
};

/// Runs start at a block.
template <class F>
void decode_along_rows(const QuantizedView& encoded, Run run, float* to) {
  const Elements<F> elements{encoded};
  const QuantizedView& q = elements.q;
  static_assert(HasExponentScales<F> || HasE4M3Scales<F>);
  const Global global = q.global.at(run.row);
  const auto step = [&](int i) NYBBLE_INLINE {
    const uint8_t scale = static_cast<const uint8_t*>(q.scales)[q.scale_index<F>(run.row, run.col + i)];
    return HasExponentScales<F> ? E8M0::decode(scale) : global.apply(kE4M3Values[scale]);
  };
  const int64_t first = run.row * q.code_cols<F>() + run.col;
  int i = 0;
  for (; i + F::kBlockSize <= run.count; i += F::kBlockSize) {
    const float block_step = step(i);
    for (int j = 0; j < F::kBlockSize; j += kLanes)
      store(to + i + j, elements.vector(first + i + j) * block_step);
  }
  if (i < run.count) elements.scale(first + i, run.count - i, step(i), to + i);
}

/// Runs start anywhere, and the blocks that they cross have adjacent scales.
template <class F>
void decode_across_blocks(const QuantizedView& encoded, Run run, float* to) {
  const Elements<F> elements{encoded};
  const QuantizedView& q = elements.q;
  const int64_t first = run.row * q.code_cols<F>() + run.col;
  int64_t block = q.scale_index<F>(run.row, run.col);
  int64_t block_end = q.block_cols - (F::kBlocking == Blocking::kFlat ? first : run.col) % q.block_cols;
  for (int i = 0; i < run.count; ++block, block_end += q.block_cols) {
    const auto end = static_cast<int>(lesser<int64_t>(block_end, run.count));
    elements.scale(first + i, end - i, q.scale<F>(block), to + i, q.zero<F>(block));
    i = end;
  }
}

/// Act-order. The groups are known to exist.
template <class F>
void decode_scattered_groups(const QuantizedView& encoded, Run run, float* to) {
  const Elements<F> elements{encoded};
  const QuantizedView& q = elements.q;
  elements.scale(run.row * q.code_cols<F>() + run.col, run.count, 1, to);
  const int32_t* groups = q.group_index + run.row / q.rows * q.cols + run.col;
  const int64_t first = q.scale_index<F>(run.row, 0);
  for (int i = 0; i < run.count; ++i)
    to[i] = (to[i] - q.zero<F>(first + groups[i])) * q.scale<F>(first + groups[i]);
}

/// FNUZ's top exponent is no special one, and so may lie beyond float16's.
template <class Element>
NYBBLE_INLINE inline float decode_fnuz(uint32_t code) {
  constexpr int kMantissa = Element::kMantissaBits;
  constexpr float kLeast = Element::decode(1);
  const uint32_t magnitude = code & 0x7F;
  const uint32_t normal = (magnitude << (23 - kMantissa)) + (uint32_t{127 - Element::kBias} << 23);
  const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int>(magnitude)) * kLeast);
  const uint32_t bits = (magnitude >> kMantissa != 0 ? normal : subnormal) | (code & 0x80) << 24;
  return float_of(code == Element::kNanCode ? bits_of(kNan) : bits);
}

template <class Element>
void load_bytes(const uint8_t* __restrict codes, int64_t count, float* __restrict to) {
  int64_t i = 0;
  if constexpr (Element::kNanCode == Element::kSignBit) {
    for (; i < count; ++i) to[i] = decode_fnuz<Element>(codes[i]);
  } else {
    for (; i + kLanes <= count; i += kLanes) store(to + i, decode_bytes<Element>(codes + i));
    for (; i < count; ++i) to[i] = Element::decode(codes[i]);
  }
}

}  // namespace

void load_floats(const void* from, DType dtype, int64_t count, float* to) {
  if (dtype == DType::kFloat32) {
    std::memcpy(to, from, static_cast<size_t>(count) * sizeof(float));
    return;
  }
  if (is_float8(dtype)) {
    return visit_float8(dtype, [&]<class Element>(Element) {
      load_bytes<Element>(static_cast<const uint8_t*>(from), count, to);
    });
  }
  const auto* codes = static_cast<const uint16_t*>(from);
  int64_t i = 0;
  if (dtype == DType::kBFloat16) {
    for (; i < count; ++i) to[i] = BFloat16::decode(codes[i]);
    return;
  }
  for (; i + kLanes <= count; i += kLanes) store(to + i, from_float16(load<Halves>(codes + i)));
  for (; i < count; ++i) to[i] = Float16::decode(codes[i]);
}

void store_floats(const float* from, int64_t count, void* to, DType dtype) {
  if (dtype == DType::kFloat32) {
    std::memcpy(to, from, static_cast<size_t>(count) * sizeof(float));
    return;
  }
  auto* codes = static_cast<uint16_t*>(to);
  int64_t i = 0;
  if (dtype == DType::kBFloat16) {
    for (; i < count; ++i) codes[i] = static_cast<uint16_t>(BFloat16::encode(from[i]));
    return;
  }
  for (; i + kLanes <= count; i += kLanes) {
    // Hardware keeps a NaN's payload, where the reference has one NaN.
    const auto bits = load<Words>(from + i);
    store(codes + i, to_float16(as_floats((bits & 0x7FFFFFFF) > kInfinityBits ? splat(0x7FFFFFFFU) : bits)));
  }
  for (; i < count; ++i) codes[i] = static_cast<uint16_t>(Float16::encode(from[i]));
}

void decode(const QuantizedView& q, Run run, float* to) {
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBlocking == Blocking::kAlongRows) {
      decode_along_rows<F>(q, run, to);
    } else if (F::facts().may_reorder_groups && q.group_index != nullptr) {
      decode_scattered_groups<F>(q, run, to);
    } else {
      decode_across_blocks<F>(q, run, to);
    }
  });
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
