#include "checkpoint/commands/chunks.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>

#include "checkpoint/files/file.hpp"
#include "core/shape.hpp"
#include "cpu/threads.hpp"
#include "ops/nesting.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

constexpr int64_t kChunkElements = int64_t{1} << 18;  // With its float32 copy, about a core's cache.
constexpr int64_t kResidentBytes = int64_t{1}
                                   << 28;  // A smaller weight stays mapped from one pass to the next.

/// `task(range, context)` for runs of rows that start at multiples of `step`. The results are in order.
template <class Task>
auto map_chunks(const Tensor& weight, int64_t step, const Context& context, const Task& task) {
  const int64_t rows = row_count(weight.shape());
  const int64_t chunk_rows = round_up(ceil_div(kChunkElements, weight.shape().back()), lesser(step, rows));
  const int64_t chunks = ceil_div(rows, chunk_rows);
  const bool is_large = weight.nbytes() > kResidentBytes;
  const Context alone{.threads = 1};
  const cpu::Team team = chunks == 1 ? cpu::Team() : cpu::Team({{}, context}, weight.numel());

  std::vector<decltype(task(RowRange{}, context))> results(
      static_cast<size_t>(matrix_count(weight.shape()) * chunks));
  std::vector<std::exception_ptr> failures(static_cast<size_t>(team.size()));
  for (int64_t matrix = 0; matrix < matrix_count(weight.shape()); ++matrix) {
    team.for_each(chunks, [&](int64_t chunk, int worker) {
      try {
        const RowRange range{matrix, chunk * chunk_rows, lesser(chunk_rows, rows - chunk * chunk_rows)};
        results[static_cast<size_t>(matrix * chunks + chunk)] = task(range, chunks == 1 ? context : alone);
        if (is_large && weight.is_contiguous()) release_pages(rows_of(weight, range));
      } catch (...) {
        failures[static_cast<size_t>(worker)] = std::current_exception();
      }
    });
    for (const std::exception_ptr& failure : failures) {
      if (failure) std::rethrow_exception(failure);
    }
    if (is_large) release_pages(rows_of(weight, {matrix, 0, rows}));
  }
  return results;
}

/// Magnitudes order as their bits do, with NaN on top. Signed, since that is the maximum every CPU has.
template <class Bits>
Bits largest_bits(const Tensor& values) {
  const Bits* bits = values.data<Bits>();
  Bits largest = 0;
  for (int64_t i = 0; i < values.numel(); ++i) {
    largest = greater(largest, static_cast<Bits>(bits[i] & std::numeric_limits<Bits>::max()));
  }
  return largest;
}

float largest_magnitude(const Tensor& values) {
  if (values.dtype() == DType::kFloat32) return std::bit_cast<float>(largest_bits<int32_t>(values));
  const auto bits = static_cast<uint16_t>(largest_bits<std::int16_t>(values));
  return values.dtype() == DType::kFloat16 ? Float16::decode(bits) : BFloat16::decode(bits);
}

template <DType kDType>
Deviation deviation_of(const void* original, const float* values, int64_t count) {
  constexpr int64_t kLanes = 8;  // Separate sums, which the compiler may keep in vectors.
  std::array<double, kLanes> errors{};
  std::array<double, kLanes> signals{};
  const auto add = [&](int64_t first, int64_t lane) {
    const float wanted = load_float(original, kDType, first + lane);
    const double error = values[first + lane] - wanted;
    errors[static_cast<size_t>(lane)] += error * error;
    signals[static_cast<size_t>(lane)] += double{wanted} * wanted;
  };
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) add(first, lane);
  }
  for (; first < count; ++first) add(first, 0);
  Deviation sum;
  for (size_t lane = 0; lane < kLanes; ++lane) sum += {errors[lane], signals[lane]};
  return sum;
}

QuantizedTensor allocated(QuantizedTensor q) {
  for_each_part(q, [](std::string_view, Tensor& part) { part = Tensor::empty(part.dtype(), part.shape()); });
  return q;
}

/// `plain`, which stands for `weight`, with its scales nested as `quantize` nests them.
QuantizedTensor nested(const Tensor& weight, const QuantizedTensor& plain, ScaleRule rule,
                       const Context& context) {
  QuantizedTensor q = with_nested_scales({"quantize", {}, context}, plain, rule);
  if (rule != ScaleRule::kSearch) return q;
  map_chunks(weight, row_step(q), context, [&](RowRange range, const Context& own) {
    const QuantizedTensor target = rows_of(plain, range);
    const int64_t first = (range.matrix * row_count(q.shape) + range.first) * q.shape.back();
    const Tensor decoded =
        plain_scales({"quantize", {}, own}, q, first / q.block_size.cols, target.scales.numel());
    quantize(rows_of(weight, range), q.format, {.block_size = q.block_size, .out = target, .scales = decoded},
             own);
    return range.count;
  });
  return q;
}

/// `quantize`, with scales of the given type.
QuantizedTensor quantized(const Tensor& values, Format format, QuantizeOptions options, DType scale_dtype,
                          const Context& context) {
  QuantizedTensor q = quantize(values, format, options, context);
  if (q.scales.dtype() == scale_dtype) return q;
  options.scale_rule = ScaleRule::kAbsmax;
  options.scales = rounded_to(q.scales.to({}, context), scale_dtype).to(values.device(), context);
  options.zero_points = q.zero_points;
  return quantize(values, format, options, context);
}

}  // namespace

Deviation deviation(const Tensor& original, const Tensor& values) {
  const auto measure = original.dtype() == DType::kFloat32   ? deviation_of<DType::kFloat32>
                       : original.dtype() == DType::kFloat16 ? deviation_of<DType::kFloat16>
                                                             : deviation_of<DType::kBFloat16>;
  return measure(original.data(), values.data<float>(), original.numel());
}

std::vector<float> largest_magnitudes(const Tensor& weight, const Context& context) {
  // The order of the values does not matter, so read them as they lie.
  const Tensor stored =
      weight.is_contiguous() || !transposed(weight).is_contiguous() ? weight : transposed(weight);
  const std::vector<float> of_chunks =
      map_chunks(stored, 1, context, [&](RowRange range, const Context& own) {
        return largest_magnitude(rows_of(stored, range).to({}, own));
      });
  std::vector<float> largest(static_cast<size_t>(matrix_count(weight.shape())));
  for (size_t chunk = 0; chunk < of_chunks.size(); ++chunk) {
    float& of_matrix = largest[chunk / (of_chunks.size() / largest.size())];
    if (magnitude_bits(of_chunks[chunk]) > magnitude_bits(of_matrix)) of_matrix = of_chunks[chunk];
  }
  return largest;
}

QuantizedTensor quantize_in_chunks(const Tensor& weight, Format format, const QuantizeOptions& options,
                                   DType scale_dtype, Device device, const Context& context) {
  QuantizeOptions plain = options;
  plain.double_quant = false;
  QuantizedTensor q = allocated(outline("quantize", format, weight.shape(), scale_dtype, plain));
  q.global_scale = options.global_scale;
  const int64_t step = q.block_size.rows == BlockSize::kWhole ? row_count(q.shape) : row_step(q);
  map_chunks(weight, step, context, [&](RowRange range, const Context& own) {
    const QuantizedTensor target = rows_of(q, range);
    QuantizeOptions of_chunk = plain;
    if (target.global_scale) of_chunk.global_scale = target.global_scale->to(device, own);
    const QuantizedTensor result =
        quantized(rows_of(weight, range).to(device, own), format, of_chunk, target.scales.dtype(), own);
    const auto copy = [&](const Tensor& from, const Tensor& to) {
      std::memcpy(to.data(), from.to({}, own).data(), static_cast<size_t>(from.nbytes()));
    };
    copy(result.codes, target.codes);
    copy(result.scales, target.scales);
    if (result.zero_points && target.zero_points) copy(*result.zero_points, *target.zero_points);
    return range.count;
  });
  return options.double_quant ? nested(weight, q, options.scale_rule, context) : q;
}

Deviation deviation_in_chunks(const Tensor& original, const QuantizedTensor& q, const Context& context) {
  const auto measure = [&](RowRange range, const Context& own) {
    return deviation(rows_of(original, range).to({}, own),
                     dequantize(rows_of(q, range), DType::kFloat32, own));
  };
  Deviation sum;
  for (const Deviation& of_chunk : map_chunks(original, row_step(q), context, measure)) sum += of_chunk;
  return sum;
}

}  // namespace nybble::checkpoint
