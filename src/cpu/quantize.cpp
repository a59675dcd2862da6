// quantize and dequantize: cuts a tensor into runs for the codec.

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
#include "cpu/training.hpp"
#include "formats/reference.hpp"
#include "formats/rounding.hpp"
#include "os/memory.hpp"

namespace nybble::cpu {
namespace {

/// Short enough that a kernel's passes over a run stay in the first-level cache.
constexpr int64_t kRun = 1024;

struct Rectangle {
  int64_t row, rows, col, cols;
};

Rectangle whole(const QuantizedView& q) { return {0, q.total_rows(), 0, q.cols}; }

template <class Visit>
void for_each_run(const Team& team, Rectangle area, Visit visit) {
  const int64_t across = ceil_div(area.cols, kRun);
  team.for_each(area.rows * across, [&](int64_t index, int worker) {
    const int64_t col = index % across * kRun;
    visit(Run{area.row + index / across, area.col + col, static_cast<int>(lesser(kRun, area.cols - col))},
          worker);
  });
}

float absmax(const Team& team, const Codec& codec, const Source& x, Rectangle area, bool skip_non_finite) {
  std::vector<uint32_t> most(static_cast<size_t>(team.size()));
  for_each_run(team, area, [&](Run run, int worker) {
    // Writing only on a new record keeps the workers from fighting over the cache line.
    if (const uint32_t bits = codec.largest(x, run, skip_non_finite); bits > most[worker])
      most[worker] = bits;
  });
  return float_of(std::ranges::max(most));
}

void quantize_rectangles(const Team& team, const Codec& codec, const Source& x, const QuantizedView& q) {
  const int64_t across = q.blocks_per_row();
  const int64_t down = ceil_div(q.rows, q.block_rows);
  const int64_t blocks = q.matrices * down * across;
  // Threads share out the blocks or, if those are few, the runs of each.
  const bool few = blocks < 4 * int64_t{team.size()};
  const Team within = few ? team : Team();
  (few ? Team() : team).for_each(blocks, [&](int64_t index, int /*worker*/) {
    const int64_t row = index / across % down * q.block_rows;
    const int64_t col = index % across * q.block_cols;
    const Rectangle block{index / across / down * q.rows + row, lesser(q.block_rows, q.rows - row), col,
                          lesser(q.block_cols, q.cols - col)};
    const float scale = Fp8::scale_for(absmax(within, codec, x, block, q.block_is_matrix()), x.dtype);
    store_float(q.scales, q.scale_dtype, index, scale);
    for_each_run(within, block, [&](Run run, int) { codec.encode_fp8(x, q, scale, run); });
  });
}

void store_code_book(const QuantizedView& q) {
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::facts().element == ElementKind::kStoredBook)
      std::ranges::copy(F::book().values, q.code_book);
  });
}

/// Redoes the decoded values of a run that `dtype` may not hold.
void keep_finite(const Codec& codec, const QuantizedView& q, Run run, DType dtype, float* values) {
  const float largest = largest_of(dtype);
  if (!codec.any_exceeds(values, run.count, largest)) return;
  for (int i = 0; i < run.count; ++i) {
    if (std::abs(values[i]) > largest) values[i] = reference::value(q, run.row, run.col + i, dtype);
  }
}

void quantize_flat(const Team& team, const Codec& codec, const Source& x, const QuantizedView& q,
                   ScaleRule rule) {
  const int64_t length = greater(kRun, q.block_cols);
  team.for_each(ceil_div(q.numel(), length), [&](int64_t index, int /*worker*/) {
    const int64_t first = index * length;
    codec.encode_blocks(
        x, q, rule, {first / q.cols, first % q.cols, static_cast<int>(lesser(length, q.numel() - first))});
  });
  store_code_book(q);
}

/// Of whole strips. `first` counts through all matrices.
void decode_rows(const PackedView& w, int64_t first, int64_t rows, void* out, DType dtype, const Call& call) {
  const Codec& codec = instruction_set_for(call).codec;
  QuantizedView q = w.quantized;
  const std::shared_ptr<void> unpacked =
      w.tiles != nullptr ? unpack_rows(w.tiles, q, first, rows, call) : nullptr;
  const int64_t size = size_of(dtype);
  os::prefer_huge_pages(out, static_cast<size_t>(rows * q.cols * size));
  for_each_run(Team(call, rows * q.cols), {first, rows, 0, q.cols}, [&](Run run, int /*worker*/) {
    void* target = static_cast<uint8_t*>(out) + ((run.row - first) * q.cols + run.col) * size;
    alignas(64) float buffer[kRun];
    float* values = dtype == DType::kFloat32 ? static_cast<float*>(target) : buffer;
    codec.decode(q, run, values);
    keep_finite(codec, q, run, dtype, values);
    if (values != target) codec.store(values, run.count, target, dtype);
  });
}

}  // namespace

float finite_absmax(const Source& x, const QuantizedView& q, const Call& call) {
  return absmax(Team(call, q.numel()), instruction_set_for(call).codec, x, whole(q), true);
}

void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Call& call) {
  if (has_integer_codes(q.format)) return encode_integers(x, q, rule, call);
  const Codec& codec = instruction_set_for(call).codec;
  const Team team(call, q.numel());
  switch (blocking_of(q.format)) {
    case Blocking::kAlongRows:
      return for_each_run(team, whole(q), [&](Run run, int) { codec.encode_blocks(x, q, rule, run); });
    case Blocking::kFlat:
      return quantize_flat(team, codec, x, q, rule);
    case Blocking::kRectangles:
      return quantize_rectangles(team, codec, x, q);
  }
}

void round_codes(const Source& x, const QuantizedView& q, const Call& call) {
  const Team team(call, q.numel() * 16);
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (HasIntegerCodes<F>) {
      encode_integers(x, q, std::nullopt, call);
    } else {
      const Rounder<F> rounder{x, q};
      const auto for_each_byte = [&](auto visit) {
        for_each_run(team, {0, 1, 0, rounder.bytes()}, [&](Run run, int /*worker*/) {
          for (int64_t byte = run.col; byte < run.col + run.count; ++byte) visit(byte);
        });
      };
      for_each_byte([&](int64_t byte) { rounder.spoil_scales(byte); });
      for_each_byte([&](int64_t byte) { rounder.round_byte(byte); });
    }
  });
  store_code_book(q);
}

void nest_scales(const float* scales, const QuantizedView& q, const Call& call) {
  const int64_t count = ceil_div(q.numel(), q.block_cols);
  const std::shared_ptr<void> memory = cpu_backend().scratch(count * sizeof(float), call);
  std::transform(scales, scales + count, static_cast<float*>(memory.get()),
                 [offset = *q.nested_offset](float scale) { return is_finite(scale) ? scale - offset : 0; });
  const QuantizedView nested{.format = Format::kDynamic8,
                             .matrices = 1,
                             .rows = 1,
                             .cols = count,
                             .block_cols = NestedScales::kBlockSize,
                             .codes = static_cast<uint8_t*>(q.scales),
                             .scales = q.nested_scales,
                             .scale_dtype = DType::kFloat32,
                             .code_book = q.code_book};
  quantize({.values = memory.get(), .stride = count}, nested, ScaleRule::kAbsmax, call);
  const bool has_nan = !std::all_of(scales, scales + count, is_finite);
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t nearest = NestedScales::kept_finite(
        nested.codes[i], q.code_book, q.nested_scales[i / NestedScales::kBlockSize], *q.nested_offset);
    nested.codes[i] = static_cast<uint8_t>(NestedScales::encode(nearest, scales[i], has_nan));
  }
  if (has_nan) q.code_book[NestedScales::kNanCode] = kNan;
}

void dequantize(const PackedView& w, void* out, DType dtype, const Call& call) {
  decode_rows(w, 0, w.quantized.total_rows(), out, dtype, call);
}

void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype, const Call& call) {
  static_assert(RowRange::kMultiple % kStripRows == 0);
  decode_rows(w, range.matrix * w.quantized.rows + range.begin, range.end - range.begin, out, dtype, call);
}

}  // namespace nybble::cpu
