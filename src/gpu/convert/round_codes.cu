// Rounding under given scales: a thread for each byte of codes.

#include "formats/rounding.hpp"
#include "gpu/operations.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {
namespace {

template <class F>
struct RoundCodes {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Rounder<F> rounder;
  bool spoils_scales;  ///< The first pass.

  NYBBLE_DEVICE void operator()() const {
    if constexpr (F::facts().element == ElementKind::kStoredBook) {
      static_assert(kThreads == 1 << F::kBits);
      if (block_index() == 0) rounder.q.code_book[thread_index()] = rounder.book.values[thread_index()];
    }
    NYBBLE_NO_UNROLL
    for (int64_t byte = grid_thread_index(); byte < rounder.bytes(); byte += grid_threads()) {
      if (spoils_scales)
        rounder.spoil_scales(byte);
      else
        rounder.round_byte(byte);
    }
  }
};

}  // namespace

void round_codes(const Source& x, const QuantizedView& q, const Stream& stream) {
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (HasIntegerCodes<F>) {
      encode_integers(x, q, std::nullopt, stream);
    } else {
      const Rounder<F> rounder{x, q};
      const Grid grid{blocks_to_stride(stream.gpu(), rounder.bytes(), RoundCodes<F>::kThreads)};
      launch(RoundCodes<F>{rounder, true}, grid, stream);
      launch(RoundCodes<F>{rounder, false}, grid, stream);
    }
  });
}

}  // namespace nybble::gpu
