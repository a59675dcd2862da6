#pragma once

#include "ops/column_order.hpp"

namespace nybble::detail {

/// What a PackedWeight points to. All of its device memory is `storage`: the tiles, if any, then each part
/// that they do not replace. Where things lie depends on the parts' types and shapes alone, never on their
/// values. So one weight's storage may be copied over another's, even under a captured graph.
struct Packing {
  Tensor storage;
  QuantizedTensor parts;  ///< Views of `storage`; null where the tiles replace a part.
  PackedView view;
  /// The memory of any `parts.group_index`, which holds the `column_order` instead. The codes are in that
  /// order.
  std::optional<Tensor> order;
};

/// Rebuilds a weight from `parts` (types and shapes only), and `hints` and `storage` as `pack` left them.
PackedWeight assemble(QuantizedTensor parts, PackHints hints, const Tensor& storage);

}  // namespace nybble::detail
