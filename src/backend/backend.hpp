#pragma once

// What ops/ asks of a back end. Arguments arrive checked, on the call's device, and never empty: every
// extent is at least 1, except `cols` in `linear` and `depth` in `gemm`.

#include <optional>
#include <string>
#include <vector>

#include "formats/operand.hpp"
#include "formats/quantized_view.hpp"
#include "formats/source.hpp"
#include "nybble/info.hpp"

namespace nybble {

/// Where and how one operation runs.
struct Call {
  Device device;
  const Context& context;
};

/// What a back end learned of a weight's values while it reordered them.
struct ExponentRange {
  int top_exponent = 0;   ///< Of the largest block scale.
  int exponent_span = 0;  ///< From that down to the least scale that matters.
};

/// A packed weight. If `tiles` is null the back end declined to reorder it, and `quantized` is whole.
/// Otherwise `tiles` replaces `quantized.codes` and, except for fp8, `quantized.scales`; those are null.
struct PackedView {
  QuantizedView quantized;
  uint8_t* tiles = nullptr;  ///< Aligned to 64 bytes.
  ExponentRange tiling;
};

/// Rows of a floating type. A row's elements are adjacent, and aligned to their size.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;  ///< Elements from one row to the next.
};

/// y[i, n] = x_scale(i) * global(n) * sum_k x[i, k] * w[n, k] + bias[n]. `y` overlaps no input.
struct Linear {
  PackedView w;
  int64_t tokens = 0;
  Rows x;
  GlobalScales x_scale;
  Rows y;
  const void* bias = nullptr;  ///< Contiguous: one for each row of each matrix.
  DType bias_dtype = DType::kFloat32;
  const void* offsets = nullptr;  ///< Set for grouped_linear, whose comment says what they mean.
  bool offsets_are_64_bit = false;

  [[nodiscard]] constexpr int64_t offset(int64_t expert) const {
    return offsets_are_64_bit ? static_cast<const int64_t*>(offsets)[expert]
                              : static_cast<const int32_t*>(offsets)[expert];
  }
};

/// c[i, n] = a.scale(i) * b.scale(n) * sum_k a[i, k] * b[n, k]. `c` overlaps no input.
struct Gemm {
  Operand a;
  Operand b;
  int64_t depth = 0;
  Rows c;
  int split_k = 0;

  [[nodiscard]] constexpr float scaled(float sum, int64_t row, int64_t col) const {
    return sum * a.scale(row) * b.scale(col);
  }
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::vector<std::string> targets() const = 0;
  [[nodiscard]] virtual std::vector<DeviceInfo> devices() const = 0;
  virtual void synchronize(const Call& call) const = 0;

  /// Used when the context has no allocator.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(size_t bytes, const Call& call) const = 0;
  virtual void zero(void* data, size_t bytes, const Call& call) const = 0;
  /// Equal shapes and types. On one device, any strides and any alignment; otherwise both are contiguous,
  /// and the copy has finished on return.
  virtual void copy(const Tensor& from, const Tensor& to, const Call& call) const = 0;

  /// Writes the one global scale of `q`: Nvfp4::global_for of the largest finite magnitude.
  virtual void choose_global_scale(const Source& x, const QuantizedView& q, const Call& call) const = 0;
  /// As reference::quantize. The padding of swizzled scales is already zero.
  virtual void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Call& call) const = 0;
  /// Writes reference::finite_mean of the scales to `q.nested_offset`.
  virtual void choose_nested_offset(const float* scales, const QuantizedView& q, const Call& call) const = 0;
  /// As reference::nest_scales.
  virtual void nest_scales(const float* scales, const QuantizedView& q, const Call& call) const = 0;
  /// reference::value of every element, rounded to `dtype`, into contiguous memory. `w` may be tiled.
  virtual void dequantize(const PackedView& w, void* out, DType dtype, const Call& call) const = 0;

  /// Bytes of tiles for a weight of this shape, or 0 if it is never reordered. Reads no data.
  [[nodiscard]] virtual int64_t tile_bytes(const QuantizedView& q) const = 0;
  /// Fills `tiles`, or declines if the values need the general kernel. May synchronize.
  virtual std::optional<ExponentRange> pack(const QuantizedView& q, uint8_t* tiles,
                                            const Call& call) const = 0;
  /// The inverse: writes the parts of `q` that the tiles replaced.
  virtual void unpack(const PackedView& w, const QuantizedView& q, const Call& call) const = 0;

  virtual void linear(const Linear& problem, const Call& call) const = 0;
  /// The same, with the codes and block scales of `x` in place of `problem.x`. Or it declines, doing nothing.
  [[nodiscard]] virtual bool try_quantized_linear(const QuantizedView& /*x*/, const Linear& /*problem*/,
                                                  const Call& /*call*/) const {
    return false;
  }
  virtual void gemm(const Gemm& problem, const Call& call) const = 0;

  /// Uninitialized memory, ordered on the call's stream.
  [[nodiscard]] std::shared_ptr<void> scratch(size_t bytes, const Call& call) const {
    return call.context.allocator ? call.context.allocator(call.device, bytes) : allocate(bytes, call);
  }
};

const Backend& cpu_backend();
const Backend& cuda_backend();
const Backend& hip_backend();

}  // namespace nybble
