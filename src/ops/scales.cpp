#include "ops/scales.hpp"

#include <algorithm>

#include "core/views.hpp"

namespace nybble {
namespace {

Tensor unnested(const Operation& op, const QuantizedTensor& q, int64_t first, int64_t count) {
  constexpr int64_t kGroup = NestedScales::kBlockSize;
  const Context& context = op.call.context;
  const int64_t first_group = first / kGroup;
  const int64_t groups = ceil_div(first + count, kGroup) - first_group;
  const Tensor codes = elements_of(q.scales, first, {count}).to({}, context);
  const Tensor factors = elements_of(q.nested_scales.value(), first_group, {groups}).to({}, context);
  const Tensor book = q.code_book.value().to({}, context);
  const float offset = *q.nested_offset.value().to({}, context).data<float>();
  const Tensor scales = Tensor::empty(DType::kFloat32, {count}, {}, context);
  for (int64_t i = 0; i < count; ++i) {
    scales.data<float>()[i] =
        NestedScales::decode(book.data<float>()[codes.data<uint8_t>()[i]],
                             factors.data<float>()[(first + i) / kGroup - first_group], offset);
  }
  return scales.to(op.call.device, context);
}

/// Undoes `swizzled_index` for the bands of 128 rows that hold the scales asked for.
Tensor unswizzled(const Operation& op, const QuantizedTensor& q, int64_t first, int64_t count) {
  const int64_t cols = ceil_div(q.shape.back(), q.block_size.cols);
  const int64_t tiles = ceil_div(cols, 4);
  const int64_t first_band = first / cols / 128;
  const int64_t bands = ceil_div(first + count, cols * 128) - first_band;
  // The axes are: band, row / 32, row % 32, column / 4, column % 4.
  const Tensor padded = op.dense(elements_of(q.scales, first_band * tiles * 512, {bands, 4, 32, tiles, 4},
                                             {tiles * 512, 4, 16, 512, 1}));
  const Tensor rows = op.dense(elements_of(padded, 0, {bands * 128, cols}, {tiles * 4, 1}));
  return elements_of(rows, first - first_band * 128 * cols, {count});
}

}  // namespace

Tensor plain_scales(const Operation& op, const QuantizedTensor& q, int64_t first, int64_t count) {
  if (q.nested_scales) return unnested(op, q, first, count);
  if (q.scale_layout == ScaleLayout::kSwizzled) return unswizzled(op, q, first, count);
  return elements_of(q.scales, first, {count});
}

Tensor global_scale_of_rows(const QuantizedTensor& q) {
  const Tensor& stored = q.global_scale.value();
  const Shape shape = appended(leading(q.shape, 1), 1);
  if (stored.numel() == checked_numel(shape)) return elements_of(stored, 0, shape);
  Shape strides(shape.size(), 0);
  if (stored.numel() > 1) {
    std::ranges::copy(Tensor(nullptr, stored.dtype(), leading(shape, 2)).strides(), strides.begin());
  }
  return elements_of(stored, 0, shape, strides);
}

Tensor fewest_global_scales(const Operation& op, const Tensor& of_rows) {
  const auto without_last_axis = [](const Tensor& scales) {
    return elements_of(scales, 0, leading(scales.shape(), 1), leading(scales.strides(), 1));
  };
  const auto repeats_in_runs_of = [&](const Tensor& scales, int64_t run) {
    const Tensor host = scales.to({}, op.call.context);
    for (int64_t i = 0; i < host.numel(); ++i) {
      if (host.data<uint32_t>()[i] != host.data<uint32_t>()[i - i % run]) return false;
    }
    return true;
  };
  // A stride of zero shows a repeat without any reading, which on a GPU would wait for the stream.
  Tensor fewest = without_last_axis(of_rows);
  if (fewest.shape().empty()) return op.dense(fewest);
  if (fewest.strides().back() != 0 && !repeats_in_runs_of(fewest, fewest.shape().back())) {
    return op.dense(fewest);
  }
  fewest = without_last_axis(fewest);
  const bool is_one = std::ranges::count(fewest.strides(), 0) == std::ssize(fewest.strides()) ||
                      repeats_in_runs_of(fewest, fewest.numel());
  return op.dense(is_one ? elements_of(fewest, 0, {}) : fewest);
}

Tensor widened(const Tensor& tensor, const Context& context) {
  if (tensor.data() == nullptr) return {nullptr, DType::kFloat32, tensor.shape()};
  const Tensor source = tensor.to({}, context);
  Tensor result = Tensor::empty(DType::kFloat32, tensor.shape(), {}, context);
  for (int64_t i = 0; i < source.numel(); ++i) {
    result.data<float>()[i] = source.dtype() == DType::kFloat8E8M0
                                  ? E8M0::decode(source.data<uint8_t>()[i])
                                  : load_float(source.data(), source.dtype(), i);
  }
  return result;
}

}  // namespace nybble
