#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/commands/output.hpp"
#include "checkpoint/health.hpp"
#include "core/shape.hpp"
#include "models/choice.hpp"
#include "models/scales.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

/// A weight to be quantized: one of the source's tensors, or one expert's rows of it.
struct Source {
  std::string layer;
  std::string tensor;
  Tensor values;  ///< [out, in] or [experts, out, in].
};

class Quantizer {
 public:
  Quantizer(const Model& model, const Destination& destination, const Recipe& recipe, const Context& context)
      : model_(model),
        recipe_(recipe),
        context_(context),
        dialect_((recipe.dialect != nullptr ? *recipe.dialect
                                            : usual_dialect(recipe.format, model.architecture.model_type))
                     .version_for(!recipe.options.symmetric)),
        options_(checked_options()),
        output_(model, destination) {}

  Report run(const Progress& progress) {
    std::vector<models::Candidate> candidates;
    for (const auto& entry : model_.dense) candidates.push_back(candidate(entry.first));
    models::choose_layers(candidates, model_.architecture, recipe_.skip);
    for (const models::Candidate& each : std::exchange(candidates, {})) plan(each);
    if (groups_.empty()) {
      std::set<std::string> reasons;
      for (const Report::Dense& tensor : output_.report().dense) reasons.insert(tensor.reason);
      fail_in(model_.files.path, "it has no layer to quantize; what it has is left for these reasons: {}",
              fmt::join(reasons, "; "));
    }
    return output_.write(progress);
  }

 private:
  /// Layers that share a global scale.
  struct Group {
    std::vector<Source> members;
    models::SharedScale scale;  ///< Empty until the first member's turn comes.
  };

  const Model& model_;
  const Recipe& recipe_;
  const Context& context_;
  const Dialect& dialect_;
  QuantizeOptions options_;
  Output output_;
  ByName<Group> groups_;

  [[nodiscard]] BlockSize usual_block_size() const {
    if (models::takes_any_rectangle(recipe_.format)) return dialect_.fp8_block_size;
    std::vector<models::Candidate> candidates;
    for (const auto& entry : model_.dense)
      candidates.push_back({entry.first, model_.oriented(entry.first).shape()});
    return {1, models::usual_group_size(recipe_.format, candidates, model_.architecture)};
  }

  [[nodiscard]] DType scale_dtype(const Tensor& values) const {
    return dialect_.has_float16_scales ? DType::kFloat16 : values.dtype();
  }

  [[nodiscard]] QuantizeOptions checked_options() const {
    QuantizeOptions options = recipe_.options;
    options.global_scale_divides = facts_of(recipe_.format).has_global_scale && dialect_.global_scale_divides;
    if (options.block_size == BlockSize{}) options.block_size = usual_block_size();
    // A shape that is whole blocks of any size, so that only the options are in question.
    Shape shape = {4096, options.block_size.cols > 0 ? 8 * options.block_size.cols : 4096};
    if (dialect_.stacks_experts) shape.insert(shape.begin(), 2);
    const std::string objection =
        dialect_.objection(outline("quantize", recipe_.format, shape, DType::kBFloat16, options));
    if (!objection.empty()) fail("the dialect {} cannot hold these weights: {}", dialect_.name, objection);
    for (const std::string& pattern : recipe_.skip) {
      if (std::ranges::none_of(model_.dense,
                               [&](const auto& entry) { return matches(pattern, entry.first); })) {
        fail("--skip {:?} matches no tensor; give whole parts of a name, as in layers.0 or mlp.*_proj",
             pattern);
      }
    }
    return options;
  }

  [[nodiscard]] QuantizedTensor outline_of(const Tensor& values) const {
    QuantizedTensor q = outline("quantize", recipe_.format, values.shape(), scale_dtype(values), options_);
    if (q.global_scale) q.global_scale = Tensor(nullptr, DType::kFloat32, leading(q.shape, 2));
    return q;
  }

  [[nodiscard]] models::Candidate candidate(const std::string& name) const {
    const Tensor values = model_.oriented(name);
    return {.name = name,
            .shape = values.shape(),
            .reason_to_keep = is_layer(name, values.shape()) ? objection(name, values) : ""};
  }

  /// Why a layer cannot be stored in this format and dialect. Empty if it can.
  [[nodiscard]] std::string objection(const std::string& name, const Tensor& values) const {
    if (!is_floating(values.dtype())) return text("its type is {}", name_of(values.dtype()));
    if (values.numel() == 0) return "it is empty";
    if (values.shape().size() == 3 && !models::has_known_axes(name, model_.architecture, model_.dense))
      return "which of its axes holds the inputs is unknown";
    const QuantizedTensor q = outline_of(values);
    if (std::string reason = models::partial_blocks(q); !reason.empty()) return reason;
    // transformers infers the size of DeepSeek's blocks from their number, and so misreads short ones.
    const auto ends_short = [](int64_t length, int64_t block) {
      return length > block && length % block != 0;
    };
    if (&dialect_ == &kDeepSeek && (ends_short(row_count(q.shape), q.block_size.rows) ||
                                    ends_short(q.shape.back(), q.block_size.cols))) {
      return text("it is not whole blocks of {} x {}", q.block_size.rows, q.block_size.cols);
    }
    const std::string reason = dialect_.objection(outline_of(sources_of(name, values).front().values));
    return reason.empty() ? "" : text("{}: {}", dialect_.name, reason);
  }

  [[nodiscard]] std::vector<Source> sources_of(const std::string& name, const Tensor& values) const {
    std::vector<Source> sources;
    if (!dialect_.stacks_experts) {
      for (const ExpertSlice& slice : expert_slices(name, values.shape(), model_.architecture)) {
        sources.push_back({slice.name, name, rows_of(values, range_of(slice))});
      }
    }
    if (sources.empty()) sources.push_back({name, name, values});
    return sources;
  }

  void plan(const models::Candidate& candidate) {
    const std::string& name = candidate.name;
    if (!candidate.reason_to_keep.empty()) return output_.plan_copy(name, candidate.reason_to_keep);
    const Tensor values = model_.oriented(name);
    for (const Source& source : sources_of(name, values)) {
      Group& group = groups_[group_name(candidate, source)];
      const size_t member = group.members.size();
      group.members.push_back(source);
      output_.plan_layer({.name = source.layer, .weight = outline_of(source.values), .dtype = values.dtype()},
                         dialect_,
                         [this, member, &group] { return quantized(group.members[member], group); });
    }
  }

  [[nodiscard]] std::string group_name(const models::Candidate& whole, const Source& source) const {
    if (!facts_of(recipe_.format).has_global_scale) return source.layer;
    if (source.layer == whole.name) return whole.fused_group;
    // The layers that were cut from one expert's matrix.
    return text("{} {}", whole.name, models::parent_and_leaf(source.layer).first);
  }

  /// Finds the group's largest magnitudes, and with them any value that is not finite.
  void scan(Group& group, const Source& next) const {
    for (const Source& member : group.members) {
      if (!group.scale.include(largest_magnitudes(member.values, context_)))
        model_.raise({member.tensor, "holds NaN or infinity; mend it, or leave it as it is with --skip"});
      if (member.layer != next.layer) release_pages(member.values);
    }
  }

  Layer quantized(const Source& source, Group& group) {
    if (group.scale.empty()) scan(group, source);
    QuantizeOptions options = options_;
    if (facts_of(recipe_.format).has_global_scale) {
      options.global_scale =
          float_tensor(group.scale.values(options.global_scale_divides), leading(source.values.shape(), 2));
    }
    Layer layer{.name = source.layer,
                .weight = quantize_in_chunks(source.values, recipe_.format, options,
                                             scale_dtype(source.values), recipe_.device, context_),
                .dtype = source.values.dtype()};
    if (dialect_.has_float16_scales && count_non_finite(layer.weight.scales) > 0)
      model_.raise({source.tensor, "has values too large for scales in float16; use compressed-tensors"});
    output_.report().add(layer, dialect_, deviation_in_chunks(source.values, layer.weight, context_));
    release_pages(source.values);
    return layer;
  }
};

}  // namespace

Report quantize_model(const fs::path& source, const Destination& destination, const Recipe& recipe,
                      const Context& context, const Progress& progress) {
  Model model = read_model(source);
  if (!model.layers.empty()) {
    fail_in(source,
            "it is already quantized; start from the original, or from `nybble convert --to bfloat16`");
  }
  record_transposed(model);
  return Quantizer(model, destination, recipe, context).run(progress);
}

}  // namespace nybble::checkpoint
