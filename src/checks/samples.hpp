#pragma once

// Seeded inputs on the host, and what the scalar reference makes of them.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "formats/elements.hpp"
#include "nybble/ops.hpp"

namespace nybble::checks {

inline constexpr std::array kFloatingTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};
inline constexpr std::array kFloat8Types = {DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kFloat8E4M3Fnuz,
                                            DType::kFloat8E5M2Fnuz};
inline constexpr float kInfinity = float_of(kInfinityBits);

/// SplitMix64. The standard distributions differ between libraries, and a failure must repeat everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  /// Both ends included.
  int64_t integer(int64_t low, int64_t high);
  bool one_in(int64_t count) { return integer(1, count) == 1; }
  float uniform(float low, float high);

  template <class Range>
  auto pick(const Range& options) {
    return options[static_cast<size_t>(integer(0, std::ssize(options) - 1))];
  }

 private:
  uint64_t state_;
};

Tensor integers_of(const std::vector<int64_t>& values, DType dtype);
Tensor filled(float value, DType dtype, Shape shape);
void fill_bytes(const Tensor& tensor, uint8_t byte);
void set_value(const Tensor& tensor, int64_t index, float value);
std::vector<float> values_of(const Tensor& tensor);

/// Uniform in (-limit, limit).
Tensor random_tensor(Random& random, DType dtype, Shape shape, float limit = 1);
/// Runs of ordinary, zero, tiny, huge, sparse and tied values.
Tensor awkward_tensor(Random& random, DType dtype, Shape shape);
void randomize_bytes(Random& random, const Tensor& tensor);

enum class GlobalScale : uint8_t { kOne, kPerRow, kPerMatrix };

/// A format with its options.
struct Encoding {
  Format format = Format::kNvfp4;
  BlockSize block_size;
  bool double_quant = false;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  std::optional<GlobalScale> global_scale;  ///< Absent: `quantize` chooses one.
  bool divides = false;
  ScaleRule rule = ScaleRule::kAbsmax;
  bool symmetric = true;
  bool act_order = false;  ///< Whether `random_weight` gives it a `group_index`.

  /// With a random global scale, on the host, if one is asked for.
  [[nodiscard]] QuantizeOptions options(Random& random, const Shape& shape) const;
};

/// Each format that can be multiplied, with its default options, and with zero points where kernels differ.
std::vector<Encoding> plain_encodings();
/// Those, and every option that changes how a weight is stored.
std::vector<Encoding> weight_encodings();
/// Those, the scale rules and dynamic8.
std::vector<Encoding> all_encodings();
/// The weight encodings of nvfp4 and mxfp4.
std::vector<Encoding> fp4_encodings();

/// Block scales lie in [2^low, 2^high), relative to one that brings the largest code near 1.
struct ScaleRange {
  int low = -3;
  int high = 1;
};

/// Random finite codes and scales. Unlike a quantized random matrix, it is quick to make, uses every code,
/// and has neighbouring scales that differ.
QuantizedTensor random_weight(Random& random, const Encoding& encoding, const Shape& shape,
                              ScaleRange range = {});

/// A shuffled `group_index` for `q`.
Tensor random_group_index(Random& random, const QuantizedTensor& q);

/// What the scalar reference gives. Everything is contiguous and on the host.
QuantizedTensor reference_quantize(const Tensor& x, Format format, const QuantizeOptions& options = {},
                                   const Tensor* up = nullptr);
Tensor reference_dequantize(const QuantizedTensor& q, DType dtype);

std::string describe(const Tensor& tensor);
std::string describe(const QuantizedTensor& q);

}  // namespace nybble::checks
