#include "checks/samples.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "formats/reference.hpp"
#include "ops/parts.hpp"

namespace nybble::checks {
namespace {

template <class Generator>
void generate(const Tensor& tensor, Generator next) {
  for (int64_t i = 0; i < tensor.numel(); ++i) store_float(tensor.data(), tensor.dtype(), i, next());
}

QuantizedTensor zeroed_parts(Format format, const Shape& shape, DType dtype, const QuantizeOptions& options) {
  QuantizedTensor q = outline("sample", format, shape, dtype, options);
  for_each_part(q, [](std::string_view, Tensor& part) {
    part = Tensor::empty(part.dtype(), part.shape());
    fill_bytes(part, 0);
  });
  if (options.global_scale) q.global_scale = options.global_scale;
  if (q.code_book) std::ranges::copy(kDynamic8Book.values, q.code_book->data<float>());
  return q;
}

float random_scale(Random& random, ScaleRange range) {
  const auto exponent = static_cast<int>(random.integer(range.low, range.high - 1));
  return std::ldexp(random.uniform(1, 2), exponent);
}

template <class F>
void randomize_codes(Random& random, const QuantizedTensor& q) {
  randomize_bytes(random, q.codes);
  if constexpr (F::kBits == 8 && HasMinifloatCodes<F>) {
    auto* codes = q.codes.data<uint8_t>();
    const int64_t count = q.codes.numel();
    for (int64_t i = 0; i < count; ++i) codes[i] -= (codes[i] & 0x7FU) > F::Element::kMaxCode ? 16 : 0;
  }
  if constexpr (F::kBits == 4 && HasIntegerCodes<F>) {
    const int64_t row_bytes = q.codes.shape().back();
    for (int64_t end = row_bytes; q.shape.back() % 2 == 1 && end <= q.codes.numel(); end += row_bytes)
      q.codes.data<uint8_t>()[end - 1] &= 15;  // padding
  }
}

template <class F>
void randomize_scales(Random& random, const QuantizedTensor& q, ScaleRange range) {
  const auto next = [&] { return random_scale(random, range); };
  if constexpr (F::facts().has_byte_scales()) {
    const QuantizedView view = view_of(q);
    for (int64_t row = 0; row < view.total_rows(); ++row) {
      for (int64_t col = 0; col < view.cols; col += F::kBlockSize) {
        q.scales.data<uint8_t>()[view.scale_index<F>(row, col)] = static_cast<uint8_t>(
            HasExponentScales<F> ? E8M0::encode(next() * power_of_two(-F::Element::kMaxExponent))
                                 : E4M3::saturate(next() * 32));
      }
    }
  } else if constexpr (HasIntegerCodes<F>) {
    generate(q.scales, [&] { return next() / (random.one_in(2) ? F::kLeast : -F::kLeast); });
    for (int64_t i = 0; q.zero_points && i < q.zero_points->numel(); ++i)
      q.zero_points->data<uint8_t>()[i] = static_cast<uint8_t>(random.bits() >> (64 - F::kBits));
  } else if (q.nested_scales) {
    randomize_bytes(random, q.scales);
    generate(*q.nested_scales, next);
    generate(*q.nested_offset, next);
  } else {
    generate(q.scales, [&] { return F::facts().element == ElementKind::kE4M3 ? next() / 256 : next(); });
  }
}

}  // namespace

uint64_t Random::bits() {
  uint64_t z = state_ += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

int64_t Random::integer(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(bits() % static_cast<uint64_t>(high - low + 1));
}

float Random::uniform(float low, float high) {
  return low + (high - low) * (static_cast<float>(bits() >> 40) * 0x1p-24F);
}

Tensor integers_of(const std::vector<int64_t>& values, DType dtype) {
  Tensor tensor = Tensor::empty(dtype, {std::ssize(values)});
  if (dtype == DType::kInt64) {
    std::ranges::copy(values, tensor.data<int64_t>());
  } else {
    std::ranges::copy(values, tensor.data<int32_t>());
  }
  return tensor;
}

Tensor filled(float value, DType dtype, Shape shape) {
  Tensor tensor = Tensor::empty(dtype, std::move(shape));
  generate(tensor, [&] { return value; });
  return tensor;
}

void fill_bytes(const Tensor& tensor, uint8_t byte) {
  std::fill_n(tensor.data<uint8_t>(), tensor.nbytes(), byte);
}

void set_value(const Tensor& tensor, int64_t index, float value) {
  store_float(tensor.data(), tensor.dtype(), index, value);
}

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(tensor.numel());
  for (int64_t i = 0; i < tensor.numel(); ++i) values[i] = load_float(tensor.data(), tensor.dtype(), i);
  return values;
}

Tensor random_tensor(Random& random, DType dtype, Shape shape, float limit) {
  Tensor tensor = Tensor::empty(dtype, std::move(shape));
  generate(tensor, [&] { return random.uniform(-limit, limit); });
  return tensor;
}

Tensor awkward_tensor(Random& random, DType dtype, Shape shape) {
  Tensor tensor = Tensor::empty(dtype, std::move(shape));
  int64_t left = 0;
  int64_t kind = 0;
  generate(tensor, [&] {
    if (left-- == 0) {
      left = random.integer(8, 150);
      kind = random.integer(0, 11);
    }
    const float x = random.uniform(-1, 1);
    if (kind == 0) return x * 0.0F;
    if (kind == 1) return x * (dtype == DType::kFloat16 ? 0x1p-20F : 0x1p-128F);
    if (kind == 2) return x * 0x1p-12F;
    if (kind == 3) return x * 300;
    if (kind == 4) return random.one_in(16) ? x : 0;
    return kind == 5 ? std::round(x * 24) / 4 : x;
  });
  return tensor;
}

void randomize_bytes(Random& random, const Tensor& tensor) {
  const int64_t bytes = tensor.nbytes();
  for (int64_t i = 0; i < bytes; i += 8) {
    const uint64_t bits = random.bits();
    std::memcpy(tensor.data<uint8_t>() + i, &bits, lesser<int64_t>(8, bytes - i));
  }
}

QuantizeOptions Encoding::options(Random& random, const Shape& shape) const {
  QuantizeOptions result{.block_size = block_size,
                         .scale_rule = rule,
                         .global_scale_divides = divides,
                         .double_quant = double_quant,
                         .scale_layout = scale_layout,
                         .symmetric = symmetric};
  if (global_scale) {
    const size_t dropped = global_scale == GlobalScale::kOne      ? shape.size()
                           : global_scale == GlobalScale::kPerRow ? 1
                                                                  : 2;
    result.global_scale = Tensor::empty(DType::kFloat32, leading(shape, dropped));
    generate(*result.global_scale,
             [&] { return divides ? random.uniform(100, 400) : 1 / random.uniform(100, 400); });
  }
  return result;
}

std::vector<Encoding> plain_encodings() {
  return {{Format::kNvfp4}, {Format::kMxfp4},
          {Format::kMxfp8}, {Format::kMxfp8E5M2},
          {Format::kNf4},   {Format::kFp4},
          {Format::kFp8},   {Format::kInt4},
          {Format::kInt8},  {.format = Format::kInt4, .symmetric = false}};
}

std::vector<Encoding> weight_encodings() {
  constexpr int64_t kWhole = BlockSize::kWhole;
  std::vector<Encoding> all = plain_encodings();
  all.insert(all.end(),
             {
                 {.format = Format::kNvfp4, .divides = true},
                 {.format = Format::kNvfp4, .global_scale = GlobalScale::kPerRow},
                 {.format = Format::kNvfp4, .global_scale = GlobalScale::kPerRow, .divides = true},
                 {.format = Format::kNvfp4, .global_scale = GlobalScale::kPerMatrix},
                 {.format = Format::kNvfp4, .scale_layout = ScaleLayout::kSwizzled},
                 {.format = Format::kMxfp4, .scale_layout = ScaleLayout::kSwizzled},
                 {.format = Format::kMxfp8, .scale_layout = ScaleLayout::kSwizzled},
                 {.format = Format::kNf4, .double_quant = true},
                 {.format = Format::kNf4, .block_size = {1, 32}},
                 {.format = Format::kNf4, .block_size = {1, 128}, .double_quant = true},
                 {.format = Format::kNf4, .block_size = {1, 256}},
                 {.format = Format::kFp4, .block_size = {1, 32}, .double_quant = true},
                 {.format = Format::kFp4, .block_size = {1, 4096}},
                 {.format = Format::kFp8, .block_size = {kWhole, kWhole}},
                 {.format = Format::kFp8, .block_size = {128, 128}},
                 {.format = Format::kFp8, .block_size = {1, 128}},
                 {.format = Format::kFp8, .block_size = {5, 24}},
                 {.format = Format::kInt4, .block_size = {1, 32}, .symmetric = false},
                 {.format = Format::kInt4, .block_size = {1, 64}, .act_order = true},
                 {.format = Format::kInt4, .block_size = {1, 96}},
                 {.format = Format::kInt4, .block_size = {1, kWhole}, .symmetric = false},
                 {.format = Format::kInt4, .block_size = {kWhole, kWhole}},
                 {.format = Format::kInt8, .block_size = {1, 32}},
                 {.format = Format::kInt8, .block_size = {1, 128}, .symmetric = false, .act_order = true},
                 {.format = Format::kInt8, .block_size = {kWhole, kWhole}, .symmetric = false},
             });
  return all;
}

std::vector<Encoding> all_encodings() {
  std::vector<Encoding> all = weight_encodings();
  for (const Format format : {Format::kMxfp4, Format::kMxfp8, Format::kMxfp8E5M2}) {
    for (const ScaleRule rule : {ScaleRule::kCeil, ScaleRule::kEven, ScaleRule::kRceil}) {
      all.push_back({.format = format, .rule = rule});
    }
  }
  for (Encoding encoding : weight_encodings()) {
    encoding.rule = ScaleRule::kSearch;
    if (facts_of(encoding.format).may_search) all.push_back(encoding);
  }
  for (const int64_t block : {512, 1024, 2048}) all.push_back({Format::kNf4, {1, block}});
  for (const int64_t block : {32, 256, 4096}) all.push_back({Format::kDynamic8, {1, block}});
  return all;
}

std::vector<Encoding> fp4_encodings() {
  std::vector<Encoding> all = weight_encodings();
  std::erase_if(all, [](const Encoding& e) { return facts_of(e.format).element != ElementKind::kE2M1; });
  return all;
}

QuantizedTensor random_weight(Random& random, const Encoding& encoding, const Shape& shape,
                              ScaleRange range) {
  Encoding complete = encoding;
  if (facts_of(encoding.format).has_global_scale && !encoding.global_scale)
    complete.global_scale = GlobalScale::kOne;
  const bool fits_float16 = range.low >= -6 && range.high <= 6;
  const DType scale_dtype = kFloatingTypes.at(random.integer(0, 2) & (fits_float16 ? 3 : 2));
  QuantizedTensor q = zeroed_parts(encoding.format, shape, scale_dtype, complete.options(random, shape));
  visit_format(q.format, [&]<class F>(F) {
    randomize_codes<F>(random, q);
    randomize_scales<F>(random, q, range);
  });
  if (encoding.act_order) q.group_index = random_group_index(random, q);
  return q;
}

Tensor random_group_index(Random& random, const QuantizedTensor& q) {
  const QuantizedView view = view_of(q);
  Tensor index = Tensor::empty(DType::kInt32, group_index_shape(q.shape));
  for (int64_t first = 0; first < index.numel(); first += view.cols) {
    int32_t* groups = index.data<int32_t>() + first;
    for (int64_t col = 0; col < view.cols; ++col) {
      groups[col] = static_cast<int32_t>(col / view.block_cols);
      std::swap(groups[col], groups[random.integer(0, col)]);
    }
  }
  return index;
}

QuantizedTensor reference_quantize(const Tensor& x, Format format, const QuantizeOptions& options,
                                   const Tensor* up) {
  QuantizedTensor q = zeroed_parts(format, x.shape(), x.dtype(), options);
  const QuantizedView view = view_of(q);
  const Source source{x.data(), up != nullptr ? up->data() : nullptr, x.dtype(), view.cols, view.cols};
  if (q.global_scale && !options.global_scale) {
    const float most = reference::finite_absmax(source, view.total_rows(), view.cols);
    *view.global.data = Nvfp4::global_for(most, q.global_scale_divides);
  }
  if (!options.double_quant) {
    reference::quantize(source, view, options.scale_rule);
    return q;
  }
  const QuantizedTensor plain =
      reference_quantize(x, format, {.block_size = options.block_size, .scale_rule = options.scale_rule}, up);
  q.codes = plain.codes;
  const bool searches = options.scale_rule == ScaleRule::kSearch;
  *view.nested_offset =
      searches ? 0 : reference::finite_mean(plain.scales.data<float>(), plain.scales.numel());
  reference::nest_scales(plain.scales.data<float>(), view);
  if (searches) reference::round_codes(source, view_of(q));
  return q;
}

Tensor reference_dequantize(const QuantizedTensor& q, DType dtype) {
  const QuantizedView view = view_of(check_parts("sample", "q", q));
  Tensor values = Tensor::empty(dtype, q.shape);
  for (int64_t row = 0; row < view.total_rows(); ++row) {
    for (int64_t col = 0; col < view.cols; ++col) {
      set_value(values, row * view.cols + col, reference::value(view, row, col, dtype));
    }
  }
  return values;
}

std::string describe(const Tensor& tensor) { return text("{} {}", name_of(tensor.dtype()), tensor.shape()); }

std::string describe(const QuantizedTensor& q) {
  std::string result = text("{} {}", name_of(q.format), q.shape);
  if (blocking_of(q.format) != Blocking::kAlongRows) {
    result += text(", blocks {} x {}, {} scales", q.block_size.rows, q.block_size.cols,
                   q.nested_scales ? "nested" : name_of(q.scales.dtype()));
  }
  if (q.zero_points) result += ", zero points";
  if (q.group_index) result += ", act-order";
  if (q.scale_layout == ScaleLayout::kSwizzled) result += ", swizzled";
  if (q.global_scale) {
    result += text(", global {} {}", q.global_scale_divides ? "divisor" : "scale", q.global_scale->shape());
  }
  return result;
}

}  // namespace nybble::checks
