#pragma once

// What the integer dialects find out alike: how wide the codes are, and which columns share a scale.

#include <set>

#include "checkpoint/dialects/common.hpp"
#include "checkpoint/dialects/words.hpp"

namespace nybble::checkpoint {

/// The format of the codes in the tensor `name`, given which widths fit the layer's shapes. If several do,
/// the config must name just one of them.
Format integer_format(const std::string& name, const std::function<bool(int64_t bits)>& fits,
                      const std::set<int64_t>& named);

/// Takes scales in any floating type.
const Tensor& take_scales(Parts& parts, const std::string& name);

/// Refuses the scales `name` unless nybble has groups of this size.
void check_group_size(const std::string& name, int64_t size);

/// A copy, since a file's tensors need not be aligned.
std::vector<int32_t> groups_of_columns(const Tensor& group_index);

/// Checks the tensor `name`, which gives each column's group, and makes it `q.group_index` unless the columns
/// are in order anyway.
void set_group_index(QuantizedTensor& q, const std::string& name, const Tensor& group_index);

/// Each column's group, whether or not `q` has act-order.
Tensor group_index_of(const QuantizedTensor& q);

/// The number of groups in a row.
int64_t group_count(const QuantizedTensor& q);

/// Scales in float16, which GPTQ's and AWQ's readers compute with. Absent if that would change one.
std::optional<Tensor> as_float16(const Tensor& scales);

}  // namespace nybble::checkpoint
