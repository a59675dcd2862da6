#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "nybble/tensor.hpp"

namespace nybble {

enum class Format : std::uint8_t {
  kNvfp4,      ///< E2M1, an E4M3 scale per 16, and a global scale.
  kMxfp4,      ///< E2M1, a power-of-two scale per 32.
  kMxfp8,      ///< E4M3, a power-of-two scale per 32.
  kMxfp8E5M2,  ///< E5M2, a power-of-two scale per 32.
  kNf4,        ///< bitsandbytes' NormalFloat code book.
  kFp4,        ///< bitsandbytes' FP4 code book, which is not E2M1.
  kFp8,        ///< E4M3, a scale per matrix, row or rectangle.
  kDynamic8,   ///< bitsandbytes' 8-bit code book. It cannot be multiplied.
  kInt4,       ///< (code - zero point) * scale, for each group along a row, each row or each matrix.
  kInt8,       ///< The same, with signed bytes.
};

/// The name that Python and the command use, such as "nvfp4".
NYBBLE_API std::string_view name_of(Format format);
NYBBLE_API Format parse_format(std::string_view name);

enum class ScaleLayout : std::uint8_t {
  kRowMajor,
  kSwizzled,  ///< The 128 x 4 tiles that Blackwell's tensor cores read. For nvfp4 and the MX formats.
};

/// The weights that share one scale. Only fp8 has any rectangle; int4 and int8 have {1, a multiple of 32},
/// {1, kWhole} or {kWhole, kWhole}.
struct BlockSize {
  static constexpr std::int64_t kWhole = -1;  ///< The whole axis, whatever its length.

  std::int64_t rows = 1;
  std::int64_t cols = 0;  ///< 0 is the format's default.

  friend bool operator==(const BlockSize&, const BlockSize&) = default;
};

/// The interchange form: row-major codes and scales, as checkpoints hold them. docs/formats.md gives each
/// part's type and shape. Axes of length 1 are ignored in those shapes.
struct QuantizedTensor {
  Format format = Format::kNvfp4;
  Shape shape;  ///< Of the values it stands for.
  Tensor codes;
  Tensor scales;
  /// nvfp4 only, float32: one number, one per row (`shape[:-1]`) or one per matrix (`shape[:-2]`).
  std::optional<Tensor> global_scale;
  bool global_scale_divides = false;
  BlockSize block_size;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  /// Double quantization: block i's scale is `code_book[scales[i]] * nested_scales[i / 256] + nested_offset`.
  std::optional<Tensor> nested_scales;
  std::optional<Tensor> nested_offset;
  /// 256 float32 values: what nested scales, or the codes of dynamic8, stand for.
  std::optional<Tensor> code_book;
  /// int4 and int8 only, typed as the codes and shaped as the scales. Absent: 8 for int4, and 0 for int8.
  std::optional<Tensor> zero_points;
  /// int4 and int8 only, int32 `[..., K]`: the group of each column of each matrix (act-order). Every group
  /// has as many columns as it would have without this.
  std::optional<Tensor> group_index;
};

namespace detail {
struct Packing;
}

/// A quantized matrix [N, K], or a stack of them [E, N, K], in the order that one device's kernels read.
/// It is immutable, and copies share memory. The order may change in any release: store `unpack(w)`.
class NYBBLE_API PackedWeight {
 public:
  explicit PackedWeight(std::shared_ptr<const detail::Packing> packing) : packing_(std::move(packing)) {}

  [[nodiscard]] Format format() const;
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t nbytes() const;

  /// Not a stable interface.
  [[nodiscard]] const detail::Packing& packing() const { return *packing_; }

 private:
  std::shared_ptr<const detail::Packing> packing_;
};

}  // namespace nybble
