#pragma once

// The layers of GPTQ, AWQ and auto-round. Every tensor is the transpose of nybble's. P fields fill a word.
//
//           qweight      qzeros       scales   g_idx
//   GPTQ    [K / P, N]   [G, N / P]   [G, N]   [K], or absent if the columns are in order
//   AWQ     [K, N / P]   [G, N / P]   [G, N]   none; the outputs in a word are interleaved

#include "checkpoint/dialects/integers.hpp"

namespace nybble::checkpoint {

/// `Dialect::read`, in whichever layout the config names.
std::optional<Layer> read_qweight(Parts& parts, const std::string& name, const Tensor& codes);

/// `Dialect::unsupported`.
std::string unsupported_qweight(const ModelFiles& files);

/// What neither layout can hold.
std::string qweight_objection(const QuantizedTensor& weight);

/// The scales and the zero points' fields, as [G, N]. Both layouts have zero points even if they are
/// symmetric.
Tensor scales_by_group(const QuantizedTensor& q);
Tensor zero_fields_by_group(const QuantizedTensor& q);

}  // namespace nybble::checkpoint
