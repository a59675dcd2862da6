#pragma once

// Act-order: a `group_index` scatters each group's columns over a row. Sorting the columns by group gives an
// ordinary weight, so back ends need nothing more than a way to gather columns.
//
// An order is int32 [matrices, K]: the stored columns by group, and within a group in their stored order.

#include "ops/parts.hpp"

namespace nybble {

/// Throws if `q`, whose parts are dense, is on the CPU and names a group that it does not have. Elsewhere,
/// finding out would wait for the stream.
void check_readable_groups(const Operation& op, std::string_view argument, const QuantizedTensor& q);

/// For a dense `q` that has a `group_index`, which `name` names. Throws unless every group has the right
/// number of columns. Waits for the stream.
Tensor column_order(const Operation& op, std::string_view name, const QuantizedTensor& q);

/// Where each stored column is among the sorted ones, over `divisor`. With a group's length for that, it is
/// the `group_index`.
Tensor inverted(const Operation& op, const Tensor& order, int64_t divisor = 1);

/// The `group_index` of columns [begin, end) of a dense `q`, which may have none, once they start at
/// `first_col` of a weight in groups of `block_cols`. Throws unless sorting would keep them within that
/// range.
Tensor regrouped(const Operation& op, std::string_view argument, const QuantizedTensor& q, int64_t begin,
                 int64_t end, int64_t block_cols, int64_t first_col);

/// Writes the codes of `q`, with their columns in `order`, to `to`.
void gather_codes(const Operation& op, const QuantizedTensor& q, const Tensor& order, const Tensor& to);

/// Writes `from`, with its columns in `order`, to the dense `to`.
void gather_values(const Operation& op, Rows from, const Tensor& order, const Tensor& to, Groups groups = {});

}  // namespace nybble
