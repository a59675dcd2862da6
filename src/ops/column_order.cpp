#include "ops/column_order.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace nybble {
namespace {

/// `index` is on the CPU.
void check_range(const Operation& op, std::string_view name, const Tensor& index, int64_t groups) {
  const std::span entries(index.data<const int32_t>(), static_cast<size_t>(index.numel()));
  const auto bad = std::ranges::find_if(entries, [&](int32_t group) { return group < 0 || group >= groups; });
  if (bad == entries.end()) return;
  fail("{}: `{}` holds {} at {}, but a row has {} groups; give indices from 0 to {}", op.name, name, *bad,
       bad - entries.begin(), groups, groups - 1);
}

Tensor order_on_host(const Operation& op, std::string_view name, const QuantizedTensor& q) {
  const QuantizedView view = view_of(q);
  const Context& context = op.call.context;
  if (view.cols > std::numeric_limits<int32_t>::max())
    fail("{}: `{}` has {} columns; give fewer than 2^31", op.name, name, view.cols);
  const Tensor index = q.group_index.value().to({}, context);
  check_range(op, name, index, view.blocks_per_row());
  Tensor sorted = Tensor::empty(DType::kInt32, {view.matrices, view.cols}, {}, context);
  for (int64_t first = 0; first < index.numel(); first += view.cols) {
    std::vector<int64_t> filled(static_cast<size_t>(view.blocks_per_row()));
    for (int32_t col = 0; col < view.cols; ++col) {
      const int32_t group = index.data<int32_t>()[first + col];
      const int64_t size = lesser(view.block_cols, view.cols - group * view.block_cols);
      if (filled[group] == size) {
        fail(
            "{}: `{}` puts more than {} columns in group {}; give each group as many as it would have in "
            "order",
            op.name, name, size, group);
      }
      sorted.data<int32_t>()[first + group * view.block_cols + filled[group]++] = col;
    }
  }
  return sorted;
}

void gather(const Operation& op, ColumnGather columns, const Tensor& order, const Tensor& to) {
  if (to.numel() == 0) return;
  columns.to = to.data();
  columns.order = order.data<int32_t>();
  columns.matrices = order.shape()[0];
  columns.cols = order.shape()[1];
  columns.rows = to.nbytes() / columns.row_bytes();
  op.backend.gather_columns(columns, op.call);
}

}  // namespace

void check_readable_groups(const Operation& op, std::string_view argument, const QuantizedTensor& q) {
  if (q.group_index && op.call.device.type == DeviceType::kCpu)
    check_range(op, text("{}.group_index", argument), *q.group_index, view_of(q).blocks_per_row());
}

Tensor column_order(const Operation& op, std::string_view name, const QuantizedTensor& q) {
  return order_on_host(op, name, q).to(op.call.device, op.call.context);
}

Tensor inverted(const Operation& op, const Tensor& order, int64_t divisor) {
  Tensor result = op.empty(DType::kInt32, order.shape());
  if (result.numel() > 0)
    op.backend.invert_order(
        {order.data<int32_t>(), result.data<int32_t>(), order.shape()[0], order.shape()[1], divisor},
        op.call);
  return result;
}

Tensor regrouped(const Operation& op, std::string_view argument, const QuantizedTensor& q, int64_t begin,
                 int64_t end, int64_t block_cols, int64_t first_col) {
  const Operation on_host(op.name, {}, op.call.context);
  const Tensor places =
      q.group_index ? inverted(on_host, order_on_host(op, text("{}.group_index", argument), q)) : Tensor();
  const int64_t cols = end - begin;
  const Tensor index = Tensor::empty(DType::kInt32, appended(leading(q.shape, 2), cols), {}, op.call.context);
  for (int64_t i = 0; i < index.numel(); ++i) {
    const int64_t col = begin + i % cols;
    const int64_t place = q.group_index ? places.data<int32_t>()[i / cols * q.shape.back() + col] : col;
    if (place < begin || place >= end) {
      fail(
          "{}: `{}.group_index` scatters groups beyond columns {} to {} (act-order), so these cannot stand "
          "alone; cut along another axis",
          op.name, argument, begin, end);
    }
    index.data<int32_t>()[i] = static_cast<int32_t>((first_col + place - begin) / block_cols);
  }
  return index.to(op.call.device, op.call.context);
}

void gather_codes(const Operation& op, const QuantizedTensor& q, const Tensor& order, const Tensor& to) {
  const int bits = code_bits(q.format);
  gather(op, {.from = q.codes.data(), .bits = bits, .from_stride = ceil_div(q.shape.back() * bits, 8)}, order,
         to);
}

void gather_values(const Operation& op, Rows from, const Tensor& order, const Tensor& to, Groups groups) {
  const int64_t size = size_of(from.dtype);
  gather(op,
         {.from = from.data,
          .bits = static_cast<int>(8 * size),
          .from_stride = from.stride * size,
          .groups = groups},
         order, to);
}

}  // namespace nybble
