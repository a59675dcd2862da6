#pragma once

// The rules of src/models that reading and writing checkpoints use throughout.

#include "checkpoint/files/safetensors.hpp"
#include "checkpoint/views.hpp"
#include "models/choice.hpp"
#include "models/loaded_names.hpp"
#include "models/roles.hpp"

namespace nybble::checkpoint {

using models::Architecture;
using models::expert_slices;
using models::ExpertSlice;
using models::fused_group;
using models::is_expert;
using models::is_layer;
using models::is_transposed;
using models::matches;
using models::module_of;
using models::reason_to_keep;
using models::required_stack;
using models::shows_conv1d;
using models::Table;
using models::table_of;
using models::tied_heads;

inline RowRange range_of(const ExpertSlice& slice) { return {slice.expert, slice.first_row, slice.rows}; }

}  // namespace nybble::checkpoint
