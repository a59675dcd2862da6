#pragma once

// Which of a model's layers are quantized. The command, `quantize_model` and `NybbleConfig` all ask here.

#include <span>
#include <string>

#include "models/families.hpp"
#include "nybble/quantized.hpp"

namespace nybble::models {

/// Equal for the layers whose names show that engines fuse them into one matrix, such as q, k and v.
std::string fused_group(std::string_view name);

/// One of a model's parameters.
struct Candidate {
  std::string name;
  Shape shape;  ///< For a layer, [out, in] or [experts, out, in].
  /// Why it stays dense, or empty. The caller starts it with any obstacle that only the caller can see.
  std::string reason_to_keep;
  /// Equal for the layers that engines fuse, which must share a global scale.
  std::string fused_group;
};

/// Completes each candidate. `skip` holds the user's patterns for `matches`. Engines run a fused group, or
/// one module's experts, in a single kernel, so a member that stays dense keeps the others dense.
void choose_layers(std::span<Candidate> candidates, const Architecture& architecture,
                   std::span<const std::string> skip);

/// The user's wish for another format in the layers that a pattern `matches`.
struct FormatRule {
  std::string pattern;
  Format format;
};

/// Throws unless each rule matches one of `layers`, which are all that could be quantized.
void check_rules(std::span<const FormatRule> rules, std::span<const std::string> layers);

/// Each candidate's format: that of the last rule that matches it, or else `usual`. Throws if layers that
/// engines run in a single kernel would differ.
std::vector<Format> choose_formats(std::vector<Candidate> candidates, const Architecture& architecture,
                                   Format usual, std::span<const FormatRule> rules,
                                   std::span<const std::string> skip);

/// Whether its blocks may have any rows and columns, so that each dialect has its own default.
bool takes_any_rectangle(Format format);

/// The group size for a model whose user names none, or 0 for the format's default. int4 gets the longest of
/// 128, 64 and 32 that leaves few more weights dense than 32 would. Engines run one size best, so all layers
/// get the same.
int64_t usual_group_size(Format format, std::span<const Candidate> candidates,
                         const Architecture& architecture);

/// A reason to keep a layer dense if its rows would end inside a block, which readers of checkpoints refuse
/// or decode wrongly. Otherwise empty.
std::string partial_blocks(const QuantizedTensor& outline);

}  // namespace nybble::models
