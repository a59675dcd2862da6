#include "formats/reference.hpp"

#include <algorithm>

#include "formats/affine.hpp"
#include "formats/rounding.hpp"
#include "formats/search.hpp"

namespace nybble::reference {
namespace {

struct Rectangle {
  int64_t row, rows, col, cols;
};

float absmax(const Source& x, Rectangle block, bool skip_non_finite) {
  uint32_t most = 0;
  for (int64_t row = block.row; row < block.row + block.rows; ++row) {
    for (int64_t col = block.col; col < block.col + block.cols; ++col) {
      const float value = x.at(row, col);
      if (is_finite(value) || !skip_non_finite) most = greater(most, magnitude_bits(value));
    }
  }
  return float_of(most);
}

template <class F>
void put_code(const QuantizedView& q, int64_t index, uint32_t code) {
  if constexpr (F::kBits == 8) {
    q.codes[index] = static_cast<uint8_t>(code);
  } else {
    const bool first = index % 2 == 0;
    const uint32_t placed = first == F::facts().high_nibble_first ? code << 4 : code;
    q.codes[index / 2] = static_cast<uint8_t>(first ? placed : q.codes[index / 2] | placed);
  }
}

/// The sum of `term` over a power of two of indices, by a balanced tree.
template <class Term>
float tree_sum(int64_t first, int64_t count, const Term& term) {
  if (count == 1) return term(first);
  return tree_sum(first, count / 2, term) + tree_sum(first + count / 2, count / 2, term);
}

/// `at(i)` is value i of the block, or zero for padding.
template <class F, class At>
search::Scale<F> searched_scale(search::Scale<F> first, Global global, float most, int64_t block, At at) {
  return search::best_scale<F>(first, global, [&](float step) {
    return tree_sum(0, block, [&](int64_t i) {
      const float quotient = search::quotient<F>(at(i), step);
      float element = 0;
      if constexpr (HasCodeBook<F>)
        element = F::book().values[F::book().nearest(quotient)];
      else
        element = F::Element::decode(F::encode(quotient));
      return search::squared_error(at(i), element, step, search::error_unit(most));
    });
  });
}

template <class F>
void quantize_along_rows(const Source& x, const QuantizedView& q, ScaleRule rule) {
  for (int64_t row = 0; row < q.total_rows(); ++row) {
    for (int64_t start = 0; start < q.cols; start += F::kBlockSize) {
      const int64_t length = lesser<int64_t>(F::kBlockSize, q.cols - start);
      const float most = absmax(x, {row, 1, start, length}, false);
      uint32_t scale = 0;
      if constexpr (HasExponentScales<F>)
        scale = F::scale_for(most, rule);
      else
        scale = F::scale_for(most, q.global.at(row));
      if (rule == ScaleRule::kSearch && most != 0 && scale != F::Scale::kNanCode) {
        scale = searched_scale<F>(scale, q.global.at(row), most, F::kBlockSize,
                                  [&](int64_t i) { return i < length ? x.at(row, start + i) : 0; });
      }
      static_cast<uint8_t*>(q.scales)[q.scale_index<F>(row, start)] = static_cast<uint8_t>(scale);

      for (int64_t i = 0; i < F::kBlockSize; ++i) {
        uint32_t code = 0;
        if (i < length && scale != F::Scale::kNanCode) {
          const float value = x.at(row, start + i);
          if constexpr (HasExponentScales<F>)
            code = F::encode(value * F::inverse(scale));
          else if (most != 0)
            code = F::encode(value / F::step(scale, q.global.at(row)));
        }
        put_code<F>(q, row * q.code_cols<F>() + start + i, code);
      }
    }
  }
}

template <class F>
void quantize_flat(const Source& x, const QuantizedView& q, ScaleRule rule) {
  const auto at = [&](int64_t index) { return x.at(index / q.cols, index % q.cols); };
  for (int64_t start = 0; start < q.numel(); start += q.block_cols) {
    const int64_t end = lesser(start + q.block_cols, q.numel());
    const bool is_short = end - start < q.block_cols;
    uint32_t most = 0;
    for (int64_t i = start; i < end; ++i) most = greater(most, magnitude_bits(at(i)));
    float scale = F::scale_for(float_of(most), is_short);
    if constexpr (search::Searchable<F>) {
      if (rule == ScaleRule::kSearch && most != 0 && is_finite(scale) && !is_short) {
        scale = searched_scale<F>(scale, {}, scale, q.block_cols, [&](int64_t i) { return at(start + i); });
      }
    }
    static_cast<float*>(q.scales)[start / q.block_cols] = scale;
    for (int64_t i = start; i < end; ++i) {
      put_code<F>(q, i, F::book().nearest(is_finite(scale) ? F::normalize(at(i), scale, is_short) : 0));
    }
  }
  if (F::kBits == 4 && q.numel() % 2 == 1) put_code<F>(q, q.numel(), F::book().nearest(0));
  if constexpr (F::facts().element == ElementKind::kStoredBook)
    std::ranges::copy(F::book().values, q.code_book);
}

template <HasIntegerCodes F>
void quantize_rectangle(F /*format*/, const Source& x, const QuantizedView& q, Rectangle block,
                        ScaleRule rule) {
  const auto for_each_value = [&](auto visit) {
    for (int64_t row = block.row; row < block.row + block.rows; ++row) {
      for (int64_t col = block.col; col < block.col + block.cols; ++col)
        visit(x.at(row, col), row * q.code_cols<F>() + col);
    }
  };
  const affine::Encoder<F> encoder(q, x.dtype);
  affine::Extremes extremes;
  for_each_value([&](float value, int64_t) { extremes.add(value); });
  affine::Fit fit = encoder.fit(extremes);
  if (rule == ScaleRule::kSearch && !fit.is_blank()) {
    fit = encoder.fit(extremes, affine::best_candidate(block.rows * block.cols, [&](int candidate) {
                        const affine::Fit rival = encoder.fit(extremes, candidate);
                        uint64_t sum = 0;
                        for_each_value([&](float value, int64_t) {
                          sum += encoder.error(value, value / rival.scale, rival, 1 / fit.scale);
                        });
                        return sum;
                      }));
  }
  encoder.store(q, q.scale_index<F>(block.row, block.col), fit);
  for_each_value([&](float value, int64_t index) {
    put_code<F>(q, index, encoder.code(fit.is_blank() ? 0 : value / fit.scale, fit.zero));
  });
}

void quantize_rectangle(Fp8 /*format*/, const Source& x, const QuantizedView& q, Rectangle block,
                        ScaleRule /*rule*/) {
  const float scale = Fp8::scale_for(absmax(x, block, q.block_is_matrix()), x.dtype);
  store_float(q.scales, q.scale_dtype, q.scale_index<Fp8>(block.row, block.col), scale);
  for (int64_t row = block.row; row < block.row + block.rows; ++row) {
    for (int64_t col = block.col; col < block.col + block.cols; ++col) {
      put_code<Fp8>(q, row * q.cols + col, Fp8::encode(x.at(row, col), scale, x.dtype));
    }
  }
}

template <class F>
void quantize_rectangles(const Source& x, const QuantizedView& q, ScaleRule rule) {
  for (int64_t matrix = 0; matrix < q.matrices; ++matrix) {
    for (int64_t row = 0; row < q.rows; row += q.block_rows) {
      for (int64_t col = 0; col < q.cols; col += q.block_cols) {
        quantize_rectangle(F{}, x, q,
                           {matrix * q.rows + row, lesser(q.block_rows, q.rows - row), col,
                            lesser(q.block_cols, q.cols - col)},
                           rule);
      }
    }
  }
}

}  // namespace

float finite_absmax(const Source& x, int64_t rows, int64_t cols) {
  return absmax(x, {0, rows, 0, cols}, true);
}

void quantize(const Source& x, const QuantizedView& q, ScaleRule rule) {
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBlocking == Blocking::kAlongRows)
      quantize_along_rows<F>(x, q, rule);
    else if constexpr (F::kBlocking == Blocking::kFlat)
      quantize_flat<F>(x, q, rule);
    else
      quantize_rectangles<F>(x, q, rule);
  });
}

float finite_mean(const float* values, int64_t count) {
  double sum = 0;
  double finite = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!is_finite(values[i])) continue;
    sum += values[i];
    ++finite;
  }
  return finite == 0 ? 0 : static_cast<float>(sum / finite);
}

void nest_scales(const float* scales, const QuantizedView& q) {
  const int64_t count = ceil_div(q.numel(), q.block_cols);
  const bool has_nan = !std::all_of(scales, scales + count, is_finite);
  std::ranges::copy(kDynamic8Book.values, q.code_book);
  if (has_nan) q.code_book[NestedScales::kNanCode] = kNan;

  const auto centred = [&](int64_t i) { return is_finite(scales[i]) ? scales[i] - *q.nested_offset : 0; };
  for (int64_t start = 0; start < count; start += NestedScales::kBlockSize) {
    const int64_t end = lesser(start + NestedScales::kBlockSize, count);
    const bool is_short = end - start < NestedScales::kBlockSize;
    uint32_t most = 0;
    for (int64_t i = start; i < end; ++i) most = greater(most, magnitude_bits(centred(i)));
    const float scale = Dynamic8::scale_for(float_of(most), is_short);
    q.nested_scales[start / NestedScales::kBlockSize] = scale;
    for (int64_t i = start; i < end; ++i) {
      const uint32_t nearest =
          NestedScales::kept_finite(kDynamic8Book.nearest(Dynamic8::normalize(centred(i), scale, is_short)),
                                    kDynamic8Book.values.data(), scale, *q.nested_offset);
      static_cast<uint8_t*>(q.scales)[i] =
          static_cast<uint8_t>(NestedScales::encode(nearest, scales[i], has_nan));
    }
  }
}

void round_codes(const Source& x, const QuantizedView& q) {
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::facts().may_nest_scales) {
      const Rounder<F> rounder{x, q};
      for (int64_t byte = 0; byte < rounder.bytes(); ++byte) rounder.round_byte(byte);
    }
  });
}

float element(const QuantizedView& q, int64_t row, int64_t col) {
  return visit_format(q.format, [&]<class F>(F) {
    const uint32_t code = q.code<F>(row * q.code_cols<F>() + col);
    if constexpr (F::facts().element == ElementKind::kStoredBook)
      return q.code_book[code];
    else if constexpr (HasCodeBook<F>)
      return F::book().values[code];
    else if constexpr (HasIntegerCodes<F>)
      return static_cast<float>(F::decode(code));
    else
      return F::Element::decode(code);
  });
}

float value(const QuantizedView& q, int64_t row, int64_t col, DType dtype) {
  const float unscaled = element(q, row, col);
  return visit_format(q.format,
                      [&]<class F>(F) { return q.value<F>(unscaled, row, col, largest_of(dtype)); });
}

}  // namespace nybble::reference
