#include "checkpoint/dialects/integers.hpp"

#include <algorithm>
#include <cstring>

namespace nybble::checkpoint {
namespace {

int64_t group_length(const QuantizedTensor& q) {
  return q.block_size.cols == BlockSize::kWhole ? q.shape.back() : q.block_size.cols;
}

}  // namespace

Format integer_format(const std::string& name, const std::function<bool(int64_t bits)>& fits,
                      const std::set<int64_t>& named) {
  std::vector<int64_t> widths;
  for (int64_t bits = 1; bits <= 8; ++bits) {
    if (fits(bits)) widths.push_back(bits);
  }
  if (widths.empty()) Parts::refuse(name, "has a shape that fits the rest of its layer at no width of codes");
  if (widths.size() > 1) std::erase_if(widths, [&](int64_t bits) { return !named.contains(bits); });
  if (widths.size() != 1) Parts::refuse(name, "is too small to show how many bits its codes have");
  if (widths[0] != 4 && widths[0] != 8)
    Parts::refuse(name, text("holds integers of {} bits, and nybble runs only 4 and 8", widths[0]));
  return widths[0] == 4 ? Format::kInt4 : Format::kInt8;
}

const Tensor& take_scales(Parts& parts, const std::string& name) {
  const Tensor& scales = parts.take(name);
  if (!is_floating(scales.dtype()) || scales.numel() == 0) {
    Parts::refuse(name, text("is {} of shape {}, but integers need scales in float16, bfloat16 or float32",
                             name_of(scales.dtype()), scales.shape()));
  }
  return scales;
}

void check_group_size(const std::string& name, int64_t size) {
  if (size != BlockSize::kWhole && size % Int4::kGroupMultiple != 0)
    Parts::refuse(
        name, text("is for groups of {}, and nybble runs only multiples of {}", size, Int4::kGroupMultiple));
}

std::vector<int32_t> groups_of_columns(const Tensor& group_index) {
  std::vector<int32_t> values(static_cast<size_t>(group_index.numel()));
  std::memcpy(values.data(), group_index.data(), static_cast<size_t>(group_index.nbytes()));
  return values;
}

void set_group_index(QuantizedTensor& q, const std::string& name, const Tensor& group_index) {
  const std::vector<int32_t> values = groups_of_columns(group_index);
  const int64_t cols = q.shape.back();
  const int64_t length = group_length(q);
  const int64_t groups = group_count(q);
  bool is_in_order = true;
  for (auto row = values.begin(); row != values.end(); row += cols) {
    std::vector<int64_t> sizes(static_cast<size_t>(groups));
    for (int64_t col = 0; col < cols; ++col) {
      if (row[col] < 0 || row[col] >= groups) {
        Parts::refuse(name, text("is out of range: it puts column {} in group {}, but there are {} groups",
                                 col, row[col], groups));
      }
      ++sizes[static_cast<size_t>(row[col])];
    }
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t wanted = lesser(length, cols - group * length);
      if (const int64_t size = sizes[static_cast<size_t>(group)]; size != wanted)
        Parts::refuse(name, text("puts {} columns in group {}, which must have {}", size, group, wanted));
    }
    is_in_order = is_in_order && std::is_sorted(row, row + cols);
  }
  if (!is_in_order) q.group_index = group_index;
}

Tensor group_index_of(const QuantizedTensor& q) {
  if (q.group_index) return *q.group_index;
  if (q.codes.data() == nullptr) return {nullptr, DType::kInt32, {q.shape.back()}};
  Tensor index = Tensor::empty(DType::kInt32, {q.shape.back()});
  const int64_t length = group_length(q);
  for (int64_t col = 0; col < index.numel(); ++col)
    index.data<int32_t>()[col] = static_cast<int32_t>(col / length);
  return index;
}

int64_t group_count(const QuantizedTensor& q) { return ceil_div(q.shape.back(), group_length(q)); }

std::optional<Tensor> as_float16(const Tensor& scales) {
  if (scales.dtype() == DType::kFloat16) return scales;
  const Tensor narrow = rounded_to(scales, DType::kFloat16);
  return have_same_values(narrow, scales) ? std::optional(narrow) : std::nullopt;
}

}  // namespace nybble::checkpoint
