#pragma once

// What a tensor is for. A checkpoint does not record its modules' classes, so this is judged by the names
// that transformers' models give them.

#include <map>
#include <string>
#include <vector>

#include "models/families.hpp"
#include "nybble/tensor.hpp"

namespace nybble::models {

using Tensors = std::map<std::string, Tensor, std::less<>>;

/// A parameter's name without ".weight".
std::string module_of(std::string_view name);

/// Cuts "a.b.c.weight" or "a.b.c" into "a.b." and "c".
std::pair<std::string, std::string> parent_and_leaf(std::string_view name);

/// Whether it could be a linear layer's: a `.weight` of two axes, or experts stacked in three.
bool is_layer(std::string_view name, const Shape& shape);

/// Whether it belongs to a routed expert.
bool is_expert(std::string_view name);

/// Why a parameter is best left unquantized, such as "embedding" or "router". Empty if it should be
/// quantized.
std::string_view reason_to_keep(std::string_view name, const Shape& shape, const Architecture& architecture);

/// The matrices that have a row for each token: embeddings and output heads.
enum class Table : uint8_t { kNone, kInputs, kOutputs };
Table table_of(std::string_view name, const Shape& shape, const Architecture& architecture);

/// Whether the glob `pattern` matches a run of whole components: "layers.1" matches
/// "model.layers.1.mlp.up_proj.weight", and nothing in layer 10.
bool matches(std::string_view pattern, std::string_view name);

/// Whether a c_attn has the shape [H, 3H], which only a Conv1D gives it.
bool shows_conv1d(const Tensors& dense);

/// Whether the model holds this parameter as [in, out], as GPT-2's Conv1D and some experts do. `dense`, the
/// unquantized tensors, can settle it for experts.
bool is_transposed(std::string_view name, const Architecture& architecture, const Tensors& dense);

/// Whether `is_transposed` knows how this stack of experts lies. Blocks along its outputs could not be run.
bool has_known_axes(std::string_view name, const Architecture& architecture, const Tensors& dense);

/// One expert's own layer, within a stack.
struct ExpertSlice {
  std::string name;
  int64_t expert = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
};

/// The layers that engines expect in place of a stack of shape [experts, out, in]. Empty if they expect none.
std::vector<ExpertSlice> expert_slices(std::string_view name, const Shape& shape,
                                       const Architecture& architecture);

/// If the unquantized model must hold this expert's layer in a stack: that stack's name. Otherwise empty.
std::string required_stack(std::string_view name, const Architecture& architecture);

}  // namespace nybble::models
