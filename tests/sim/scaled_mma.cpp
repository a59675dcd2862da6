// The block-scaled mma.sync of sm_120a.

#include "gpu/blackwell/scaled_mma.hpp"

#include "gpu/blackwell/cvt.hpp"
#include "sim/rounding.hpp"

namespace nybble::sim {
namespace {

using Layout = ScaledMmaLayout;

/// Of the block that holds `k`. The hardware's E4M3 scale has no sign.
double scale_of(uint32_t scales, int k, bool is_mx) {
  return is_mx ? E8M0::decode(scales >> k / 32 * 8 & 0xFF) : E4M3::decode(scales >> k / 16 * 8 & 0x7F);
}

void multiply(std::span<void* const> lanes) {
  const auto of = [&](int lane) -> const ScaledMma& { return *static_cast<const ScaledMma*>(lanes[lane]); };
  const bool is_mx = of(0).is_mx;
  std::array<std::array<float, 16>, 64> a;  // [k][m]
  std::array<std::array<float, 64>, 8> b;   // [n][k]
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 32; ++i) {
      const auto [m, k] = Layout::a(lane, i);
      a[k][m] = e2m1_value(of(lane).a.word[i / 8] >> i % 8 * 4);
    }
    for (int i = 0; i < 16; ++i) {
      const auto [n, k] = Layout::b(lane, i);
      b[n][k] = e2m1_value(of(lane).b[i / 8] >> i % 8 * 4);
    }
  }
  std::array<std::array<double, 16>, 8> sums{};  // [n][m]
  for (int first = 0; first < 64; first += 16) {
    std::array<double, 16> a_scales;
    for (int m = 0; m < 16; ++m) a_scales[m] = scale_of(of(Layout::a_scale_lane(m)).a_scales, first, is_mx);
    for (int n = 0; n < 8; ++n) {
      std::array<float, 16> exact{};
      for (int k = first; k < first + 16; ++k) {
        for (int m = 0; m < 16; ++m) exact[m] += a[k][m] * b[n][k];
      }
      const double b_scale = scale_of(of(Layout::b_scale_lane(n)).b_scales, first, is_mx);
      for (int m = 0; m < 16; ++m) sums[n][m] += exact[m] * a_scales[m] * b_scale;
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const auto [m, n] = Layout::d(lane, i);
      of(lane).d[i] = truncated(of(lane).d[i] + sums[n][m]);
    }
  }
}

}  // namespace

void scaled_mma(ScaledMma operands) { together(&operands, multiply); }

}  // namespace nybble::sim
