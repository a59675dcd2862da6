#pragma once

// What ops/ asks of a back end. Arguments arrive checked, on the call's device, and never empty: every
// extent is at least 1, except `cols` in `linear` and `depth` in `gemm`.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/float64.hpp"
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

/// How much of a weight a GPU's tensor cores can take exactly, in one 16-bit type. Each includes those
/// before.
enum class Fit : uint8_t {
  kWhole,
  kRaisedRows,  ///< All, once some small rows are raised by a power of two each.
  kNanRows,     ///< All but rows that hold NaN, which need no arithmetic.
  kOddRows,     ///< All but a few rows, which another kernel computes.
  kNone,
};

/// What a back end learned of a weight's values while it packed them. Hints steer the choice of a kernel, and
/// no more: a multiply is right with any.
struct PackHints {
  Fit in_bfloat16 = Fit::kWhole;
  Fit in_float16 = Fit::kWhole;
  bool fits_bytes = true;  ///< Whether every row can meet 8-bit activations.

  [[nodiscard]] constexpr Fit fit(DType dtype) const {
    return dtype == DType::kBFloat16 ? in_bfloat16 : dtype == DType::kFloat16 ? in_float16 : Fit::kNone;
  }
};

/// A packed weight. If `tiles` is null the back end does not reorder such weights, and `quantized` is whole.
/// Otherwise `tiles` replaces `quantized.codes`, `quantized.zero_points` and, unless the format scales sums,
/// `quantized.scales`; those are null. There is never a `group_index`: `pack` has sorted the columns.
struct PackedView {
  QuantizedView quantized;
  uint8_t* tiles = nullptr;  ///< Aligned to 64 bytes.
  PackHints hints;
};

/// Rows of a floating type. A row's elements are adjacent, and aligned to their size.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;  ///< Elements from one row to the next.
};

/// The activations of a multiply: values, or the codes and block scales of a quantized tensor.
struct Input {
  Rows values;  ///< With codes: no data, but the type and stride that they would decode to.
  const QuantizedView* codes = nullptr;  ///< In host memory, and without global scales...
  GlobalScales scale;                    ///< ...which are here.
};

/// Which tokens go to which expert. See grouped_linear.
struct Groups {
  const void* offsets = nullptr;  ///< Null if there is one matrix for all tokens.
  bool are_64_bit = false;

  [[nodiscard]] constexpr bool exist() const { return offsets != nullptr; }
  [[nodiscard]] constexpr int64_t end_of(int64_t expert) const {
    return are_64_bit ? static_cast<const int64_t*>(offsets)[expert]
                      : static_cast<const int32_t*>(offsets)[expert];
  }
};

/// What becomes of a sum once all of K is in it, and the global scales.
struct Ending {
  const void* bias = nullptr;  ///< Contiguous: one for each row of each matrix.
  DType bias_dtype = DType::kFloat32;
  Rows y;  ///< It overlaps no input.
};

/// y[i, n] = x.scale(i) * global(n) * sum_k x[i, k] * w[n, k] + bias[n]
struct Linear {
  PackedView w;
  int64_t tokens = 0;
  Input x;
  Groups groups;
  Ending ending;
  Activations activations = Activations::kExact;
  const QuantizedView* quantized_x = nullptr;  ///< What `x` was given as, even if act-order has decoded it.
};

/// to[row, col] = from[row, order[matrix of row, col]]. The two sides do not overlap.
struct ColumnGather {
  const void* from = nullptr;
  void* to = nullptr;
  int bits = 0;  ///< Of an element: 4, 8, 16 or 32. Nibbles are low first, and an odd row ends in a zero.
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t from_stride = 0;         ///< Bytes from one row to the next. The rows of `to` are adjacent.
  const int32_t* order = nullptr;  ///< [matrices][cols]
  int64_t matrices = 1;
  Groups groups;  ///< Which rows belong to which matrix. Without them, each has an equal share.

  [[nodiscard]] constexpr int64_t row_bytes() const { return ceil_div(cols * bits, 8); }

  /// Some matrix's order, whatever the offsets hold.
  [[nodiscard]] constexpr const int32_t* order_of(int64_t row) const {
    if (matrices == 1) return order;
    if (!groups.exist()) return order + row / (rows / matrices) * cols;
    int64_t first = 0;
    for (int64_t last = matrices - 1; first < last;) {
      const int64_t middle = (first + last) / 2;
      if (groups.end_of(middle) > row)
        last = middle;
      else
        first = middle + 1;
    }
    return order + first * cols;
  }

  /// An entry of `order` as a column. A packed weight's memory is the caller's, and may hold anything.
  [[nodiscard]] constexpr uint32_t column(uint32_t entry) const {
    return lesser(entry, static_cast<uint32_t>(cols - 1));
  }

  /// Byte `index` of a row of nibbles.
  [[nodiscard]] constexpr uint8_t nibble_pair(const uint8_t* row, const int32_t* its_order,
                                              int64_t index) const {
    const auto nibble = [&](int64_t col) {
      const uint32_t source = column(its_order[col]);
      return row[source / 2] >> source % 2 * 4 & 15;
    };
    return static_cast<uint8_t>(nibble(2 * index) | (2 * index + 1 < cols ? nibble(2 * index + 1) << 4 : 0));
  }
};

/// to[matrix, order[matrix, i]] = i / divisor. Entries that name no column are skipped.
struct OrderInverse {
  const int32_t* order = nullptr;
  int32_t* to = nullptr;
  int64_t matrices = 0;
  int64_t cols = 0;
  int64_t divisor = 1;

  [[nodiscard]] constexpr int64_t entries() const { return matrices * cols; }

  constexpr void place(int64_t entry) const {
    const int64_t i = entry % cols;
    if (order[entry] >= 0 && order[entry] < cols)
      to[entry - i + order[entry]] = static_cast<int32_t>(i / divisor);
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
    const float of_row = a.scale(row);
    const float of_col = b.scale(col);
    const float value = sum * of_row * of_col;
    return is_finite(value) ? value : sum * of_col * of_row;  // One scale may undo the other.
  }

  /// Whether a sum can overflow before scales bring it back. float16 and 8-bit floats are too small for that.
  [[nodiscard]] constexpr bool may_overflow_early() const {
    const auto is_wide = [](DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kBFloat16; };
    return (a.scales != nullptr || b.scales != nullptr) && (is_wide(a.dtype) || is_wide(b.dtype));
  }

  /// `value`, an output, unless it is not finite though all of its terms are. Then it is summed again, in
  /// double.
  [[nodiscard]] constexpr float mended(float value, int64_t row, int64_t col) const {
    if (is_finite(value) || !is_finite(a.scale(row)) || !is_finite(b.scale(col))) return value;
    Float64 sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const float left = a.value(a.index(row, k));
      const float right = b.value(b.index(col, k));
      if (!is_finite(left) || !is_finite(right)) return value;
      sum += Float64{left} * right;
    }
    return static_cast<float>(sum * a.scale(row) * b.scale(col));
  }
};

class Blocks;
class Training;

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::vector<std::string> targets() const = 0;
  [[nodiscard]] virtual std::vector<DeviceInfo> devices() const = 0;
  virtual void synchronize(const Call& call) const = 0;

  [[nodiscard]] virtual const Training& training() const = 0;

  /// Used when the context has no allocator.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(size_t bytes, const Call& call) const = 0;
  virtual void zero(void* data, size_t bytes, const Call& call) const = 0;
  /// Equal shapes and types. On one device, any strides and any alignment; otherwise both are contiguous,
  /// and the copy has finished on return.
  virtual void copy(const Tensor& from, const Tensor& to, const Call& call) const = 0;
  virtual void gather_columns(const ColumnGather& gather, const Call& call) const = 0;
  virtual void invert_order(const OrderInverse& inverse, const Call& call) const = 0;

  /// Writes the one global scale of `q`: Nvfp4::global_for of the largest finite magnitude.
  virtual void choose_global_scale(const Source& x, const QuantizedView& q, const Call& call) const = 0;
  /// As reference::quantize. The padding of swizzled scales is already zero.
  virtual void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Call& call) const = 0;
  /// Fills `q.codes`, and a stored code book, under the scales and zero points that `q` already holds.
  /// See Rounder.
  virtual void round_codes(const Source& x, const QuantizedView& q, const Call& call) const = 0;
  /// Writes reference::finite_mean of the scales to `q.nested_offset`.
  virtual void choose_nested_offset(const float* scales, const QuantizedView& q, const Call& call) const = 0;
  /// As reference::nest_scales.
  virtual void nest_scales(const float* scales, const QuantizedView& q, const Call& call) const = 0;
  /// reference::value of every element, rounded to `dtype`, into contiguous memory. `w` may be tiled.
  virtual void dequantize(const PackedView& w, void* out, DType dtype, const Call& call) const = 0;

  /// Bytes of tiles for a weight of this format and shape, or 0 if it is never reordered. Reads no data, and
  /// no pointer of `q` means anything.
  [[nodiscard]] virtual int64_t tile_bytes(const QuantizedView& q) const = 0;
  /// Fills `tiles`, whatever the values.
  virtual PackHints pack(const QuantizedView& q, uint8_t* tiles, const Call& call) const = 0;
  /// The inverse: writes the parts of `q` that the tiles replaced.
  virtual void unpack(const PackedView& w, const QuantizedView& q, const Call& call) const = 0;

  virtual void linear(const Linear& problem, const Call& call) const = 0;
  virtual void gemm(const Gemm& problem, const Call& call) const = 0;
  [[nodiscard]] virtual const Blocks& blocks() const = 0;

  /// Uninitialized memory, ordered on the call's stream.
  [[nodiscard]] std::shared_ptr<void> scratch(size_t bytes, const Call& call) const {
    return call.context.allocator ? call.context.allocator(call.device, bytes) : allocate(bytes, call);
  }

  /// For kernels that read values: if the input has codes, decodes them into the scratch that it returns.
  [[nodiscard]] std::shared_ptr<void> decode_input(Input& x, const Call& call) const {
    const QuantizedView* codes = std::exchange(x.codes, nullptr);
    if (codes == nullptr || codes->numel() == 0) return {};
    std::shared_ptr<void> memory =
        scratch(static_cast<size_t>(codes->numel() * size_of(x.values.dtype)), call);
    x.values.data = memory.get();
    dequantize({.quantized = *codes}, x.values.data, x.values.dtype, call);
    return memory;
  }
};

const Backend& cpu_backend();
const Backend& cuda_backend();
const Backend& hip_backend();
const Backend& sycl_backend();

}  // namespace nybble
