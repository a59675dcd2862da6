// The second half of a split through memory: a thread adds the parts of one output, and finishes it.

#include "gpu/linear/mend.hpp"
#include "gpu/linear/planning.hpp"
#include "gpu/linear/terms.hpp"

namespace nybble::gpu {
namespace {

constexpr int kSumTokens = 4;

template <class F>
struct SumSplits {
  static constexpr int kThreads = kPanelRows * kSumTokens;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Problem p;
  const float* parts;
  int split;

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    const Work work = find_own_work(p).work;
    const int64_t rows = p.w.quantized.rows;
    const int row = work.first_row + static_cast<int>(thread_index() % kPanelRows);
    const int token = static_cast<int>(thread_index() / kPanelRows);
    wait_for_predecessor();
    if (token >= work.tokens || row >= rows) return;
    const RowTerms terms = RowTerms::of(p, p, work, row, p.rescaling != nullptr ? p.rescaling->restore : 1);
    const int64_t token_sums = p.terms.count * rows;
    const float* first = parts + (work.first_token + token) * token_sums + row;
    float sums[kMostTerms] = {};
    for (int part = 0; part < split; ++part) {
      NYBBLE_UNROLL
      for (int term = 0; term < kMostTerms; ++term)
        sums[term] += term < p.terms.count ? first[part * p.tokens * token_sums + term * rows] : 0;
    }
    const float sum = add_terms(sums[0], sums[1], sums[2]);
    if (!store_one(p, p, work, 0, token, row, sum, terms)) mend<F, false>(p, work, token, row);
  }
};

}  // namespace

void sum_splits(const Problem& problem, const float* parts, int split, const Stream& stream) {
  Problem p = problem;
  p.schedule = Request{problem, stream.gpu(), stream.context().overrides}.schedule(kPanelRows, kSumTokens, 1);
  visit_format_with<&FormatFacts::multiplies>(p.w.quantized.format, [&]<class F>(F) {
    launch(SumSplits<F>{p, parts, split}, {.blocks = p.schedule.items(), .overlaps = true}, stream);
  });
}

}  // namespace nybble::gpu
