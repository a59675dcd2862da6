#pragma once

// What several dialects store alike.

#include "checkpoint/dialect.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/roles.hpp"
#include "checkpoint/views.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {

/// `name` without `suffix`, if it ends so.
std::optional<std::string> without_suffix(const std::string& name, std::string_view suffix);

/// Whether it could hold a layer's codes, a byte or less each, under the parameter's own name.
bool holds_codes(const std::string& name, const Tensor& tensor, DType dtype);

/// The shape of the tensor `name`, which is refused unless it is a matrix or a stack of them.
const Shape& matrix_shape(const std::string& name, const Tensor& codes);

/// Refuses a tensor that only a scheme which nybble lacks would store.
[[noreturn]] void refuse_other_scheme(const std::string& name);

/// The small JSON object whose text a tensor holds.
Json take_json(Parts& parts, const std::string& name);

/// The blocks that give the scales their shape: one of those that the config names or, where it leaves that
/// open, the first of `usual` that fits.
BlockSize block_size_of(const Parts& parts, const Scheme& scheme, const std::string& scales_name,
                        const Shape& shape, const std::vector<BlockSize>& usual);

/// E2M1 codes with `<layer>_scale`: nvfp4, or mxfp4 if the scales are exponents.
Layer read_e2m1(Parts& parts, const std::string& layer, const std::string& codes_name,
                const std::string& global_scale_name, bool divides);

/// E2M1 codes in bytes of either sign, with exponents under any name.
Layer read_mxfp4(Parts& parts, const std::string& layer, const std::string& scales_name);

/// E4M3 codes: fp8 in the blocks that the config and the scales' shape give, or mxfp8.
Layer read_e4m3(Parts& parts, const std::string& layer, const std::string& scales_name);

/// The objection to a format that a dialect lacks.
std::string lacks_format(const QuantizedTensor& weight);

/// The objection to rows that are not whole blocks, or to swizzled scales or a global scale for each row.
std::string irregularity(const QuantizedTensor& weight);

/// fp8's blocks as checkpoints know them.
enum class Fp8Blocks : uint8_t { kTensor, kRow, kRectangle };
Fp8Blocks fp8_blocks(const QuantizedTensor& weight);

/// With every part in the type and shape that `quantize` gives.
QuantizedTensor canonical(const QuantizedTensor& weight);

/// A scale for the whole tensor or for each matrix, in float32, inverted if `invert`. One number gets
/// `scalar` as its shape.
Tensor tensor_scale(const Tensor& scale, bool invert, const Shape& scalar);

/// Adds the layer's `input_scale`, if it has one, in the convention of `dialect`.
void store_input_scale(const Layer& layer, const Dialect& dialect, const Shape& scalar, Tensors& tensors);

/// Throws unless `describe` says the same of every layer, since the dialect's config can say only one thing.
Json common_to_all(const Contents& contents, const Dialect& dialect, Json (*describe)(const Layer& layer));

}  // namespace nybble::checkpoint
