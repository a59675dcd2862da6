#pragma once

// What a new checkpoint says of its activations: what its source said, or what the user asks for.

#include "checkpoint/dialect.hpp"

namespace nybble::checkpoint {

/// Leaves the layer's activations unquantized if `dialect` has no words for them. Returns whether it did so.
bool drop_unsayable_inputs(Layer& layer, const Dialect& dialect);

inline constexpr std::string_view kDroppedInputsNote =
    "the 8-bit activations and their scales are left out: beside these weights, the new config leaves "
    "activations unquantized";

/// Declares dynamic 8-bit activations, with a scale for each token, wherever an engine reads them.
class InputsRequest {
 public:
  /// The references must outlive it. With `kExact` it changes nothing.
  InputsRequest(Activations type, const Dialect& dialect, const models::Architecture& architecture)
      : type_(type), dialect_(dialect), architecture_(architecture) {}

  /// It passes over embeddings and heads. The layer's parts need no memory.
  void apply(Layer& layer);

  [[nodiscard]] bool is_granted_anywhere() const { return is_granted_; }
  /// Names the first layer that could not have them, the cause and the remedy. Empty if there is none.
  [[nodiscard]] const std::string& refusal() const { return refusal_; }

 private:
  Activations type_;
  const Dialect& dialect_;
  const models::Architecture& architecture_;
  bool is_granted_ = false;
  std::string refusal_;
};

}  // namespace nybble::checkpoint
