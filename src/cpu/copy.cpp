#include <cstring>
#include <vector>

#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

/// Strides are in bytes.
struct Axis {
  int64_t length;
  int64_t from;
  int64_t to;
};

/// At least two, with neighbours merged where both tensors allow it.
std::vector<Axis> merged_axes(const Tensor& from, const Tensor& to) {
  const int64_t size = size_of(from.dtype());
  std::vector<Axis> axes;
  for (size_t i = 0; i < from.shape().size(); ++i) {
    Axis axis{from.shape()[i], from.strides()[i] * size, to.strides()[i] * size};
    if (axis.length == 1) continue;
    if (!axes.empty() && axes.back().from == axis.from * axis.length &&
        axes.back().to == axis.to * axis.length) {
      axis.length *= axes.back().length;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  while (axes.size() < 2) axes.insert(axes.begin(), {1, size, size});
  return axes;
}

template <int64_t kSize>
void copy_patch(const uint8_t* from, uint8_t* to, Axis rows, Axis cols) {
  for (int64_t row = 0; row < rows.length; ++row) {
    const uint8_t* source = from + row * rows.from;
    uint8_t* target = to + row * rows.to;
    if (cols.from == kSize && cols.to == kSize) {
      std::memcpy(target, source, static_cast<size_t>(cols.length * kSize));
      continue;
    }
    for (int64_t col = 0; col < cols.length; ++col) {
      std::memcpy(target + col * cols.to, source + col * cols.from, kSize);
    }
  }
}

template <class Element>
void gather_row(ColumnGather gather, const void* from, const int32_t* order, void* to) {
  for (int64_t col = 0; col < gather.cols; ++col)
    static_cast<Element*>(to)[col] = static_cast<const Element*>(from)[gather.column(order[col])];
}

void gather_nibbles(ColumnGather gather, const void* from, const int32_t* order, void* to) {
  for (int64_t byte = 0; byte < gather.row_bytes(); ++byte)
    static_cast<uint8_t*>(to)[byte] = gather.nibble_pair(static_cast<const uint8_t*>(from), order, byte);
}

}  // namespace

void gather_columns(const ColumnGather& gather, const Call& call) {
  const auto gather_one = gather.bits == 4    ? gather_nibbles
                          : gather.bits == 8  ? gather_row<uint8_t>
                          : gather.bits == 16 ? gather_row<uint16_t>
                                              : gather_row<uint32_t>;
  Team(call, gather.rows * gather.cols).for_each(gather.rows, [&](int64_t row, int /*worker*/) {
    gather_one(gather, static_cast<const uint8_t*>(gather.from) + row * gather.from_stride,
               gather.order_of(row), static_cast<uint8_t*>(gather.to) + row * gather.row_bytes());
  });
}

// The last two axes go patch by patch, so that a transpose uses whole cache lines on both sides.
void copy(const Tensor& from, const Tensor& to, const Call& call) {
  std::vector<Axis> outer = merged_axes(from, to);
  const Axis cols = outer.back();
  const Axis rows = outer[outer.size() - 2];
  outer.resize(outer.size() - 2);

  const int64_t size = size_of(from.dtype());
  const auto copy_one = size == 1   ? copy_patch<1>
                        : size == 2 ? copy_patch<2>
                        : size == 4 ? copy_patch<4>
                                    : copy_patch<8>;
  const int64_t patch_rows = 32;
  const int64_t patch_cols = cols.from == size && cols.to == size ? int64_t{1} << 18 : 32;
  const int64_t across = ceil_div(cols.length, patch_cols);
  const int64_t down = ceil_div(rows.length, patch_rows);
  const int64_t planes = from.numel() / (rows.length * cols.length);

  Team(call, from.numel() / 4).for_each(planes * down * across, [&](int64_t patch, int /*worker*/) {
    const int64_t col = patch % across * patch_cols;
    const int64_t row = patch / across % down * patch_rows;
    const uint8_t* source = from.data<uint8_t>() + row * rows.from + col * cols.from;
    uint8_t* target = to.data<uint8_t>() + row * rows.to + col * cols.to;
    int64_t plane = patch / across / down;
    for (size_t axis = outer.size(); axis-- > 0; plane /= outer[axis].length) {
      source += plane % outer[axis].length * outer[axis].from;
      target += plane % outer[axis].length * outer[axis].to;
    }
    copy_one(source, target, {lesser(patch_rows, rows.length - row), rows.from, rows.to},
             {lesser(patch_cols, cols.length - col), cols.from, cols.to});
  });
}

}  // namespace nybble::cpu
