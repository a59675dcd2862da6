#include "gpu/packed/survey.hpp"

#include <algorithm>
#include <cstring>

namespace nybble::gpu {
namespace {

/// No top is taken to be lower, which keeps the factor that undoes a kernel's rescaling a normal float32.
constexpr int kLeastTop = -95;

int top_of(const RowSurvey& row) { return greater(static_cast<int>(row.top_exponent) - 127, kLeastTop); }

int least_of(const RowSurvey& row) { return 255 - static_cast<int>(row.depth) - 127; }

/// Judges each row against the largest scale of the weight.
class Judge {
 public:
  Judge(const QuantizedView& q, std::span<const RowSurvey> rows, device::Target code)
      : q_(q), facts_(facts_of(q.format)), code_(code) {
    for (const RowSurvey& row : rows) top_ = greater(top_, top_of(row));
  }

  [[nodiscard]] std::optional<Rescaling> rescaling(NarrowType type) const {
    return rescaling_for(q_, {top_, 0}, type, code_);
  }

  [[nodiscard]] bool is_exact(const RowSurvey& row, NarrowType type, int raise) const {
    // Scales that multiply sums never meet those of another row.
    const int top = facts_.scales_sums ? top_of(row) : top_;
    const int least = least_of(row) + raise;
    return row.flaw == 0 && rescaling_for(q_, {top, greater(top - least, 0)}, type, code_).has_value();
  }

  /// Only a row that needs it is raised, so that ordinary weights have no notes to read.
  [[nodiscard]] int raise_for(const RowSurvey& row) const {
    const auto suits_both = [&](int raise) {
      return is_exact(row, {.is_bf16 = true}, raise) && is_exact(row, {.is_bf16 = false}, raise);
    };
    const int most = lesser(top_ - top_of(row), RowNote::kMostRaise);
    const bool needs_raise = !suits_both(0) || !is_exact_in_bytes(row, 0);
    return facts_.scale == ScaleKind::kE8M0 && needs_raise && suits_both(most) ? most : 0;
  }

  /// As E4M3, a row may lose only what is far below its own largest scale.
  [[nodiscard]] bool fits_bytes(const RowSurvey& row) const {
    constexpr int kMostBinadesBelow = 6;
    const int raise = raise_for(row);
    return row.flaw != 0 || is_exact_in_bytes(row, raise) || top_ - top_of(row) - raise <= kMostBinadesBelow;
  }

 private:
  [[nodiscard]] bool is_exact_in_bytes(const RowSurvey& row, int raise) const {
    return q_.format != Format::kMxfp4 || top_ - least_of(row) - raise <= kExactByteBinades;
  }

  const QuantizedView& q_;
  FormatFacts facts_;
  device::Target code_;
  int top_ = kLeastTop;
};

/// Fills one type's notes and odd rows.
Fit take_notes(const Judge& judge, std::span<const RowSurvey> rows, NarrowType type, const TileLayout& layout,
               uint8_t* notes) {
  Fit fit = Fit::kWhole;
  std::vector<int32_t> odd = {0};
  for (size_t i = 0; i < rows.size(); ++i) {
    const int raise = judge.raise_for(rows[i]);
    const bool is_exact = judge.is_exact(rows[i], type, raise);
    const bool is_odd = !is_exact && rows[i].flaw != static_cast<uint32_t>(Flaw::kNan);
    notes[i] = is_exact ? static_cast<uint8_t>(raise) : RowNote::kLeftOut;
    if (notes[i] != 0)
      fit = std::max(fit, is_odd ? Fit::kOddRows : is_exact ? Fit::kRaisedRows : Fit::kNanRows);
    if (is_odd) odd.push_back(static_cast<int32_t>(i));
  }
  odd[0] = static_cast<int32_t>(odd.size() - 1);
  if (odd[0] > layout.most_odd_rows() || !judge.rescaling(type)) return Fit::kNone;
  std::memcpy(notes + layout.noted_rows, odd.data(), odd.size() * sizeof(int32_t));
  return fit;
}

}  // namespace

Findings findings_of(const QuantizedView& q, std::span<const RowSurvey> rows, device::Target code) {
  const TileLayout layout(q);
  const Judge judge(q, rows, code);
  Findings findings{.bytes = std::vector<uint8_t>(layout.bytes() - layout.summary_start)};
  findings.hints.fits_bytes =
      std::ranges::all_of(rows, [&](const RowSurvey& row) { return judge.fits_bytes(row); });
  Summary summary;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const NarrowType type{.is_bf16 = dtype == DType::kBFloat16};
    uint8_t* notes = findings.bytes.data() + (layout.notes_start(dtype) - layout.summary_start);
    const Fit fit = take_notes(judge, rows, type, layout, notes);
    (type.is_bf16 ? findings.hints.in_bfloat16 : findings.hints.in_float16) = fit;
    findings.raises_rows |= std::any_of(notes, notes + rows.size(), RowNote::raise_of);
    Rescaling rescaling = judge.rescaling(type).value_or(Rescaling{});
    if (!findings.hints.fits_bytes) rescaling.normalize = -rescaling.normalize;
    for (auto handled = static_cast<int>(fit); handled < Summary::kFits; ++handled)
      summary.rescalings.at(Summary::index_of(dtype, static_cast<Fit>(handled))) = rescaling;
  }
  std::memcpy(findings.bytes.data(), &summary, sizeof(summary));
  return findings;
}

}  // namespace nybble::gpu
