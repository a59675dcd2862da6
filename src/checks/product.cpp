#include "checks/product.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "formats/reference.hpp"
#include "ops/parts.hpp"

namespace nybble::checks {
namespace {

/// Steps between the checked outputs. They are prime, so that a sample visits every place within a tile.
struct Sample {
  int64_t token_step = 1;
  int64_t col_step = 1;
};

Sample sample_for(int64_t tokens, const QuantizedView& w) {
  constexpr int64_t kMultiplyAdds = int64_t{1} << 23;
  constexpr int64_t kCostOfDecoding = 8;
  Sample sample;
  for (const Sample next : {Sample{3, 1}, {7, 3}, {7, 7}, {13, 13}, {13, 37}, {31, 61}}) {
    const int64_t passes = tokens / sample.token_step + kCostOfDecoding * lesser(tokens, w.matrices);
    if (passes * w.rows / sample.col_step * w.cols <= kMultiplyAdds) break;
    sample = {lesser(next.token_step, tokens), next.col_step};
  }
  return sample;
}

/// The allowed error, as a share of the sum of the terms' magnitudes.
double summing_tolerance(int64_t count) {
  // Rounding errors grow as the root of K. Tensor cores truncate instead, once for every 8 or 16 terms.
  const auto terms = static_cast<double>(count);
  return (terms / 8 + 2 * std::sqrt(terms) + 8) * 0x1p-23;
}

/// The same, with the rounding of code-book weights.
double relative_tolerance(const Product& product) {
  const double summing = summing_tolerance(product.w.shape.back());
  if (!facts_of(product.w.format).rounds_weights()) return summing;
  const DType dtype = product.quantized_x ? DType::kBFloat16 : product.x.dtype();
  const double unit = dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-24;
  return summing + (2 + unit) * unit;
}

/// What two roundings to float16 can add to a code-book weight that is subnormal there. Small weights get
/// less than that: only what is left once the largest scale has been moved up to 2^14.
double subnormal_tolerance(const Product& product, const QuantizedView& w) {
  if (!facts_of(w.format).rounds_weights() || product.quantized_x || product.x.dtype() != DType::kFloat16)
    return 0;
  double largest = 0;
  for (int64_t i = 0; i < product.w.scales.numel(); ++i)
    largest = std::fmax(largest, std::abs(w.scale<Nf4>(i)));
  return 2 * 0x1p-25 * lesser(largest * 0x1p-14, 1.0);
}

struct Sum {
  double value = 0;
  double magnitude = 0;

  void add(double term) {
    value += term;
    magnitude += std::abs(term);
  }
};

/// [line][k]
std::vector<float> lines_of(const Tensor& matrix, bool by_rows) {
  const auto [rows, cols] = std::pair(matrix.shape()[0], matrix.shape()[1]);
  const Operand operand{.data = matrix.data(), .dtype = matrix.dtype()};
  std::vector<float> values(matrix.numel());
  for (int64_t i = 0; i < matrix.numel(); ++i)
    values[by_rows ? i : i % cols * rows + i / cols] = operand.value(i);
  return values;
}

}  // namespace

Shape Product::out_shape() const {
  return appended(leading(quantized_x ? quantized_x->shape : x.shape(), 1), leading(w.shape, 1).back());
}

std::string describe(const Product& product) {
  std::string result = text("w {}; x {}; out {}", describe(product.w),
                            product.quantized_x ? describe(*product.quantized_x) : describe(product.x),
                            name_of(product.out_dtype));
  if (product.activations != Activations::kExact) result += text("; as {}", name_of(product.activations));
  if (product.bias) result += text("; bias {}", name_of(product.bias->dtype()));
  if (product.offsets) result += text("; offsets {}", name_of(product.offsets->dtype()));
  return result;
}

Expected::Expected(const Product& product, Activations rounded)
    : cols_(product.out_shape().back()), intervals_(checked_numel(product.out_shape())) {
  const QuantizedView w = view_of(product.w);
  std::vector<float> x = values_of(
      product.quantized_x ? reference_dequantize(*product.quantized_x, DType::kFloat32) : product.x);
  const std::vector<float> bias =
      product.bias ? values_of(*product.bias) : std::vector<float>(w.total_rows());
  const int64_t tokens = checked_numel(leading(product.out_shape(), 1));
  const Sample sample = sample_for(tokens, w);
  for (int64_t token = 0; token < tokens && rounded != Activations::kExact; ++token)
    round_token(std::span(x).subspan(token * w.cols, w.cols), rounded);
  const double tolerance =
      rounded == Activations::kExact ? relative_tolerance(product) : summing_tolerance(w.cols);
  std::vector<double> underflow(tokens, static_cast<double>(w.cols) * 0x1p-126);
  if (const double each = subnormal_tolerance(product, w); each > 0) {
    for (int64_t i = 0; i < std::ssize(x); ++i) underflow[i / w.cols] += each * std::abs(x[i]);
  }
  const auto interval_of = [&](Sum sum, int64_t token) {
    return around(sum.value,
                  sum.magnitude == 0 ? 0
                                     : tolerance * sum.magnitude + underflow[token] +
                                           truncation_error(sum.value, sum.magnitude, rounded),
                  product.out_dtype);
  };
  const Groups groups{product.offsets ? product.offsets->data() : nullptr,
                      product.offsets && product.offsets->dtype() == DType::kInt64};

  std::vector<float> weights(w.cols);
  int64_t begin = 0;
  for (int64_t expert = 0; expert < w.matrices; ++expert) {
    const int64_t end = product.offsets ? groups.end_of(expert) : tokens;
    for (int64_t col = cols_ - 1; col >= 0 && begin < end; col -= sample.col_step) {
      const int64_t row = expert * w.rows + col;
      for (int64_t k = 0; k < w.cols; ++k) weights[k] = entering_weight(w, row, k, rounded);
      const int64_t first = begin + col / sample.col_step % lesser(sample.token_step, end - begin);
      for (int64_t token = first; token < end; token += sample.token_step) {
        Sum sum;
        for (int64_t k = 0; k < w.cols; ++k) sum.add(double{x[token * w.cols + k]} * weights[k]);
        sum.add(bias[row]);
        intervals_[token * cols_ + col] = interval_of(sum, token);
      }
    }
    begin = end;
  }
  std::fill(intervals_.begin() + begin * cols_, intervals_.end(), Interval{0, 0});
}

Expected::Expected(const PlainProduct& product)
    : cols_(product.b.shape()[1]), intervals_(product.a.shape()[0] * cols_) {
  const int64_t rows = product.a.shape()[0];
  const int64_t depth = product.a.shape()[1];
  const std::vector<float> a = lines_of(product.a, true);
  const std::vector<float> b = lines_of(product.b, false);
  const auto scale = [](const std::optional<Tensor>& scales, int64_t line) -> double {
    return scales ? scales->data<float>()[line % scales->numel()] : 1;
  };
  const Sample sample = sample_for(rows, {.matrices = 1, .rows = cols_, .cols = depth});
  for (int64_t col = cols_ - 1; col >= 0; col -= sample.col_step) {
    for (int64_t row = col / sample.col_step % sample.token_step; row < rows; row += sample.token_step) {
      const double factor = scale(product.scale_a, row) * scale(product.scale_b, col);
      Sum sum;
      for (int64_t k = 0; k < depth; ++k) sum.add(factor * a[row * depth + k] * b[col * depth + k]);
      intervals_[row * cols_ + col] =
          around(sum.value, summing_tolerance(depth) * sum.magnitude, product.out_dtype);
    }
  }
}

Expected::Interval Expected::around(double value, double error, DType dtype) {
  if (std::isinf(value)) error = 0;
  return {round_to(dtype, static_cast<float>(value - error)),
          round_to(dtype, static_cast<float>(value + error))};
}

Fault Expected::fault_in(const Tensor& y) const {
  const std::vector<float> found = values_of(y.to({}));
  int64_t wrong = 0;
  int64_t nans = 0;
  int64_t first = 0;
  int64_t last = 0;
  for (int64_t i = 0; i < y.numel(); ++i) {
    const auto [low, high] = intervals_.at(i);
    if (found[i] >= low && found[i] <= high) continue;
    // An infinite term may meet a zero or its own negation in a kernel that splits or pads its operands.
    if (std::isnan(found[i]) && (std::isnan(low) || (std::isinf(low) && low == high))) continue;
    if (wrong++ == 0) first = i;
    last = i;
    nans += std::isnan(found[i]) ? 1 : 0;
  }
  if (wrong == 0) return {};
  return text(
      "{} of {} outputs are wrong ({} NaN or unwritten), from [{}, {}] to [{}, {}]; the first is {} "
      "and should be in [{}, {}]",
      wrong, y.numel(), nans, first / cols_, first % cols_, last / cols_, last % cols_, found[first],
      intervals_[first].low, intervals_[first].high);
}

Product random_product(Random& random, const Encoding& encoding, DType dtype, int64_t tokens,
                       const Shape& w_shape) {
  Product product{.x = random_tensor(random, dtype, {tokens, w_shape.back()}),
                  .w = random_weight(random, encoding, w_shape),
                  .out_dtype = random.one_in(3) ? random.pick(kFloatingTypes) : dtype};
  if (random.one_in(2))
    product.bias = random_tensor(random, random.pick(kFloatingTypes), leading(w_shape, 1), 4);
  return product;
}

Product random_fp4_product(Random& random, const Encoding& encoding, int64_t tokens, const Shape& w_shape) {
  std::vector<Encoding> alike = fp4_encodings();
  std::erase_if(alike, [&](const Encoding& other) { return other.format != encoding.format; });
  Product product = random_product(random, encoding, random.pick(kFloatingTypes), 0, w_shape);
  product.quantized_x = random_weight(random, random.pick(alike), {tokens, w_shape.back()});
  return product;
}

Product with_odd_scales(Random& random, Product product) {
  for (const QuantizedTensor& q : {product.w, *product.quantized_x}) {
    const QuantizedView view = view_of(q);
    const auto any_scale = [&]() -> uint8_t& {
      const int64_t row = random.integer(0, view.total_rows() - 1);
      const int64_t col = random.integer(0, view.cols - 1);
      return q.scales
          .data<uint8_t>()[visit_format(q.format, [&]<class F>(F) { return view.scale_index<F>(row, col); })];
    };
    for (int i = 0; i < 8 && facts_of(q.format).scale == ScaleKind::kE4M3; ++i) {
      any_scale() ^= E4M3::kSignBit;
      any_scale() = 0;
    }
    any_scale() = 0xFF;  // NaN in both formats
  }
  return product;
}

PlainProduct random_plain_product(Random& random, DType a, DType b, int64_t rows, int64_t cols,
                                  int64_t depth) {
  const auto matrix = [&](DType dtype, const Shape& shape) {
    if (!is_float8(dtype)) return random_tensor(random, dtype, shape);
    Tensor codes = Tensor::empty(dtype, shape);
    randomize_bytes(random, codes);
    const Operand operand{.data = codes.data(), .dtype = dtype};
    for (int64_t i = 0; i < codes.numel(); ++i)
      codes.data<uint8_t>()[i] ^= is_finite(operand.value(i)) ? 0 : 16;
    return codes;
  };
  const auto scale = [&](DType dtype, const Shape& each) -> std::optional<Tensor> {
    if (!is_float8(dtype)) return {};
    const float largest = visit_float8(dtype, [](auto element) { return decltype(element)::kMax; });
    return random_tensor(random, DType::kFloat32, random.one_in(2) ? each : Shape{}, 4 / largest);
  };
  return {matrix(a, {rows, depth}), matrix(b, {depth, cols}), scale(a, {rows, 1}), scale(b, {cols}),
          random.pick(kFloatingTypes)};
}

std::string describe(const PlainProduct& product) {
  return text("a {}; b {}; out {}", describe(product.a), describe(product.b), name_of(product.out_dtype));
}

}  // namespace nybble::checks
