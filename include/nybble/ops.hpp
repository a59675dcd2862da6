#pragma once

// The operations. Each runs on its tensors' device, takes any shape, strides and alignment, and throws
// ArgumentError before it writes anything. "Floating" means float32, float16 or bfloat16.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "nybble/quantized.hpp"

namespace nybble {

/// How a block's scale is chosen. The last four are for the MX formats, where `kAbsmax` means `kFloor`.
enum class ScaleRule : std::uint8_t {
  kAbsmax,  ///< Map the largest magnitude to the largest code.
  kSearch,  ///< The representable scale with the least squared error.
  kFloor,   ///< Round the largest magnitude's exponent down, as the OCP specification does.
  kCeil,    ///< Round it up.
  kEven,    ///< Round the largest magnitude to the element's precision, then its exponent down.
  kRceil,   ///< The least power of two under which nothing clips.
};

NYBBLE_API std::string_view name_of(ScaleRule rule);
NYBBLE_API ScaleRule parse_scale_rule(std::string_view name);

struct QuantizeOptions {
  BlockSize block_size;
  ScaleRule scale_rule = ScaleRule::kAbsmax;
  /// nvfp4 only, shaped as in QuantizedTensor. Absent: one number, from the largest finite magnitude.
  std::optional<Tensor> global_scale;
  bool global_scale_divides = false;
  bool double_quant = false;  ///< nf4 and fp4 only: store the scales in 8 bits.
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  /// The result of an earlier call with the same shape, type and options, to be overwritten.
  std::optional<QuantizedTensor> out;
  /// Block scales to round under, in place of choosing them: shaped and typed as the result's, which become a
  /// copy. nvfp4 then needs its `global_scale` too.
  std::optional<Tensor> scales;
  bool symmetric = true;  ///< int4 and int8 only: if false, each block gets a zero point.
  /// The zero points that go with `scales`. The result has a copy, whatever `symmetric` says.
  std::optional<Tensor> zero_points;
  /// int4 and int8 only, as in QuantizedTensor: which columns form each group. Waits for the stream.
  std::optional<Tensor> group_index;
};

/// Blocks run along the last axis of floating `x`; for nf4, fp4 and dynamic8, over all of it flattened.
/// A block that holds NaN or infinity gets a NaN scale.
NYBBLE_API QuantizedTensor quantize(const Tensor& x, Format format, const QuantizeOptions& options = {},
                                    const Context& context = {});

/// `quantize(silu(gate) * up)` in one pass. The product is computed in float32 and rounded to their type.
NYBBLE_API QuantizedTensor silu_mul_quantize(const Tensor& gate, const Tensor& up, Format format,
                                             const QuantizeOptions& options = {},
                                             const Context& context = {});

NYBBLE_API Tensor dequantize(const QuantizedTensor& q, DType dtype, const Context& context = {});
NYBBLE_API Tensor dequantize(const PackedWeight& w, DType dtype, const Context& context = {});
NYBBLE_API void dequantize(const QuantizedTensor& q, const Tensor& out, const Context& context = {});
NYBBLE_API void dequantize(const PackedWeight& w, const Tensor& out, const Context& context = {});

// Cutting and joining change no value. A result is new memory, with row-major scales that are not nested, and
// with one global scale, one for each matrix or one for each row: the fewest that suffice. Blocks shrink
// where an edge falls inside one; if the format has no smaller ones, the error names the multiple to use. A
// negative axis counts from the end. On a GPU these may wait for the stream, to read scales.
// With a `group_index`, an edge along the last axis must leave each group on one side, and pieces whose rows
// are joined must have the same one.

/// Entries [begin, end) of `q` along `axis`.
NYBBLE_API QuantizedTensor slice(const QuantizedTensor& q, int axis, std::int64_t begin, std::int64_t end,
                                 const Context& context = {});
/// One entry of the first axis of a stack, such as one expert's matrix.
NYBBLE_API QuantizedTensor select(const QuantizedTensor& q, std::int64_t index, const Context& context = {});
/// Pieces of one format, side by side. Along the last axis, their global scales must be equal.
NYBBLE_API QuantizedTensor concatenate(std::span<const QuantizedTensor> pieces, int axis,
                                       const Context& context = {});
/// Matrices of one format and shape, along a new first axis.
NYBBLE_API QuantizedTensor stack(std::span<const QuantizedTensor> pieces, const Context& context = {});

/// Reorders `q`, [N, K] or [E, N, K], for its device. Waits for the stream.
NYBBLE_API PackedWeight pack(const QuantizedTensor& q, const Context& context = {});
NYBBLE_API QuantizedTensor unpack(const PackedWeight& w, const Context& context = {});

/// What lies between the two multiplies of a feed-forward block. It takes the float32 sums, and gives NaN
/// where one is not finite. All but the last halve them: the first half is the gate `g`, the second `up`.
enum class Gate : std::uint8_t {
  kSilu,      ///< silu(g) * up
  kGelu,      ///< gelu(g) * up, with the normal distribution to within 2e-6
  kGeluTanh,  ///< The same under the approximation by tanh.
  /// g * sigmoid(1.702 g) * (up + 1), with g <= 7 and |up| <= 7. In one weight, their rows alternate.
  kGptOss,
  kRelu2,  ///< max(sum, 0)^2
};

NYBBLE_API std::string_view name_of(Gate gate);
NYBBLE_API Gate parse_gate(std::string_view name);

/// `x / sqrt(mean(x^2) + epsilon) * weight` for each row, computed in float32 and rounded to the type of `x`.
struct RmsNorm {
  Tensor weight;  ///< Floating, [K].
  float epsilon = 0;
};

/// What a multiply may round its activations to, under a scale for each token, where that is faster. With few
/// tokens, or on a device or with a format that has no such kernel, they stay exact.
enum class Activations : std::uint8_t {
  kExact,
  kFp8,   ///< E4M3, for nvfp4, mxfp4, int4 and fp8 weights. nvfp4's weights are then rounded to E4M3 too.
  kInt8,  ///< For int4 and int8 weights.
};

NYBBLE_API std::string_view name_of(Activations activations);
NYBBLE_API Activations parse_activations(std::string_view name);

struct LinearOptions {
  std::optional<Tensor> out;       ///< Floating; written and returned.
  std::optional<DType> out_dtype;  ///< Default: that of `out`, else of `x`, else bfloat16.
  std::optional<RmsNorm> norm;     ///< Applied to `x`, which must not be quantized.
  std::optional<Gate> gate;
  std::optional<Tensor> residual;  ///< Floating, shaped as the result; added last, before the rounding.
  Activations activations = Activations::kExact;
};

struct Layer {
  PackedWeight weight;
  std::optional<Tensor> bias;
};

/// `x[..., K] * w[N, K]^T + bias[N]`, summed in float32 and rounded once. `x` and `bias` are floating.
NYBBLE_API Tensor linear(const Tensor& x, const PackedWeight& w, const std::optional<Tensor>& bias = {},
                         const LinearOptions& options = {}, const Context& context = {});
NYBBLE_API Tensor linear(const QuantizedTensor& x, const PackedWeight& w,
                         const std::optional<Tensor>& bias = {}, const LinearOptions& options = {},
                         const Context& context = {});
/// `linear` as if the layers' rows were joined. Up to three whose formats agree take one launch on a GPU.
/// With a gate that halves, there is one layer, or a gate's and an up's of one shape.
NYBBLE_API Tensor linear(const Tensor& x, std::span<const Layer> layers, const LinearOptions& options = {},
                         const Context& context = {});

/// `linear` for experts: `w` is [E, N, K] and `bias` is [E, N]. The rows of `x[M, K]` are sorted by expert,
/// and `offsets[E]` (int32 or int64, on the device) holds their cumulative ends. Rows past the last end give
/// zeros. Offsets that decrease or leave [0, M] cannot raise from a GPU, so they fill the result with NaN.
NYBBLE_API Tensor grouped_linear(const Tensor& x, const PackedWeight& w, const Tensor& offsets,
                                 const std::optional<Tensor>& bias = {}, const LinearOptions& options = {},
                                 const Context& context = {});
NYBBLE_API Tensor grouped_linear(const QuantizedTensor& x, const PackedWeight& w, const Tensor& offsets,
                                 const std::optional<Tensor>& bias = {}, const LinearOptions& options = {},
                                 const Context& context = {});

struct ExpertBlockOptions {
  Gate gate = Gate::kSilu;
  std::optional<Tensor> out;       ///< Floating; written and returned.
  std::optional<DType> out_dtype;  ///< Default: that of `out`, else of `x`.
  Activations activations = Activations::kExact;
};

/// For each token of `x[M, K]`, the sum over its experts of `weight * down(gate(up(x)))`, added in their
/// order in `chosen`. `up` and `down` are stacks [E, N, K], and the results of each may be rounded to the
/// type of `x`. `chosen[M, top_k]` is int32 or int64, and `weights[M, top_k]` floating. An index that names
/// no expert adds nothing. It never waits for the stream.
NYBBLE_API Tensor expert_block(const Tensor& x, const Layer& up, const Layer& down, const Tensor& chosen,
                               const Tensor& weights, const ExpertBlockOptions& options = {},
                               const Context& context = {});

struct GemmOptions {
  std::optional<Tensor> scale_a;  ///< float32: one number, or one for each row, as [M] or [M, 1].
  std::optional<Tensor> scale_b;  ///< float32: one number, or one for each column, as [N] or [1, N].
  /// The most parts into which a GPU cuts K. Their sums are float32, and are added in order. 0: its choice.
  int split_k = 0;
  std::optional<Tensor> out;  ///< Floating; written and returned.
  /// Default: that of `out`, else the operands' floating type. That is float32 if they have two, and bfloat16
  /// if they have none.
  std::optional<DType> out_dtype;
};

/// `a[M, K] * b[K, N]`, summed in float32, scaled, and rounded once. Each operand is floating or an 8-bit
/// E4M3 or E5M2 float, OCP or FNUZ, and enters exactly.
NYBBLE_API Tensor gemm(const Tensor& a, const Tensor& b, const GemmOptions& options = {},
                       const Context& context = {});

}  // namespace nybble
