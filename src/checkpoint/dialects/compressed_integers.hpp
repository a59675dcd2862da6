#pragma once

// The integer layers of compressed-tensors. P fields fill a word, and a stack has its experts in front.
//
//                    codes                      weight_zero_point, if asymmetric
//   pack-quantized   weight_packed [N, K / P]   words [N / P, G], or int8 if there is one scale
//   int-quantized    weight [N, K], int8        int8 [N, G]
//
// Both have weight_scale [N, G] or [1], and may have weight_g_idx [K]. Only the first has weight_shape.

#include "checkpoint/dialects/integers.hpp"

namespace nybble::checkpoint::compressed_tensors {

/// Whether the files hold integer codes for this parameter.
bool has_integers(const Parts& parts, const std::string& parameter);

Layer read_integers(Parts& parts, const std::string& parameter);

std::string integer_objection(const QuantizedTensor& weight);

Tensors store_integers(const Layer& layer);

/// A config group, without its targets.
Json integer_scheme(const Layer& layer);

/// Whether engines want the codes as bytes, and not packed, for the activations that the layer declares.
bool has_byte_codes(const Layer& layer);

/// A config group's `input_activations`, if they have 8 bits. Otherwise null.
Json input_scheme(const Layer& layer);

}  // namespace nybble::checkpoint::compressed_tensors
