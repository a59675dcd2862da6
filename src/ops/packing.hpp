#pragma once

#include "ops/parts.hpp"

namespace nybble::detail {

/// What a PackedWeight points to. All of its device memory is `storage`: the tiles, if any, then each part
/// that they do not replace. Everything else is host data that a binding can keep apart from the memory.
struct Packing {
  Tensor storage;
  QuantizedTensor parts;  ///< Views of `storage`; null where the tiles replace a part.
  std::optional<ExponentRange> tiling;
  PackedView view;
};

/// Rebuilds a weight from `parts` (types and shapes only), `tiling` and `storage` as `pack` left them.
PackedWeight assemble(QuantizedTensor parts, std::optional<ExponentRange> tiling, const Tensor& storage);

}  // namespace nybble::detail
