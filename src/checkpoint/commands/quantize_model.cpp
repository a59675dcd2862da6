#include <algorithm>
#include <set>

#include "checkpoint/commands/output.hpp"
#include "core/shape.hpp"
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
        dialect_(recipe.dialect != nullptr ? *recipe.dialect
                                           : usual_dialect(recipe.format, model.architecture.model_type)),
        options_(checked_options()),
        output_(model, destination) {}

  Report run(const Progress& progress) {
    for (const auto& entry : model_.dense) plan(entry.first);
    if (groups_.empty()) {
      std::set<std::string> reasons;
      for (const Report::Dense& tensor : output_.report().dense) reasons.insert(tensor.reason);
      fail_in(model_.files.path, "it has no layer to quantize; what it has is left for these reasons: {}",
              fmt::join(reasons, "; "));
    }
    note_split_groups();
    return output_.write(progress);
  }

 private:
  /// Layers that share a global scale.
  struct Group {
    std::vector<Source> members;
    std::vector<float> largest;  ///< Of each matrix. Empty until the first member's turn comes.
  };

  const Model& model_;
  const Recipe& recipe_;
  const Context& context_;
  const Dialect& dialect_;
  QuantizeOptions options_;
  Output output_;
  ByName<Group> groups_;

  [[nodiscard]] QuantizeOptions checked_options() const {
    QuantizeOptions options = recipe_.options;
    options.global_scale_divides = recipe_.format == Format::kNvfp4 && dialect_.global_scale_divides;
    if (recipe_.format == Format::kFp8 && options.block_size == BlockSize{})
      options.block_size = dialect_.fp8_block_size;
    // A shape that every format and dialect has room for.
    const std::string objection =
        dialect_.objection(outline("quantize", recipe_.format, {2, 4096, 4096}, DType::kBFloat16, options));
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
    QuantizedTensor q = outline("quantize", recipe_.format, values.shape(), values.dtype(), options_);
    if (q.global_scale) q.global_scale = Tensor(nullptr, DType::kFloat32, leading(q.shape, 2));
    return q;
  }

  [[nodiscard]] std::string reason_to_copy(const std::string& name) const {
    const Tensor values = model_.oriented(name);
    std::string reason(reason_to_keep(name, values.shape(), model_.architecture));
    if (!reason.empty()) return reason;
    if (std::ranges::any_of(recipe_.skip, [&](const std::string& pattern) { return matches(pattern, name); }))
      return "--skip";
    if (!is_floating(values.dtype())) return text("its type is {}", name_of(values.dtype()));
    if (values.numel() == 0) return "it is empty";
    if (values.shape().size() == 3 && !has_known_axes(name, model_.architecture, model_.dense))
      return "which of its axes holds the inputs is unknown";
    const QuantizedTensor q = outline_of(values);
    // bitsandbytes stores blocks that straddle rows, but decodes them wrongly on a CPU with AVX-512.
    if (q.format != Format::kFp8 && q.shape.back() % q.block_size.cols != 0) {
      return text("its rows are not whole blocks of {}", q.block_size.cols);
    }
    // Likewise for DeepSeek's short blocks, since transformers infers the blocks' size from their number.
    const auto ends_short = [](int64_t length, int64_t block) {
      return length > block && length % block != 0;
    };
    if (&dialect_ == &kDeepSeek && (ends_short(row_count(q.shape), q.block_size.rows) ||
                                    ends_short(q.shape.back(), q.block_size.cols))) {
      return text("it is not whole blocks of {} x {}", q.block_size.rows, q.block_size.cols);
    }
    reason = dialect_.objection(q);
    return reason.empty() ? "" : text("{}: {}", dialect_.name, reason);
  }

  void plan(const std::string& name) {
    if (std::string reason = reason_to_copy(name); !reason.empty())
      return output_.plan_copy(name, std::move(reason));
    const Tensor values = model_.oriented(name);
    std::vector<Source> sources;
    if (!dialect_.stacks_experts) {
      for (const ExpertSlice& slice : expert_slices(name, values.shape(), model_.architecture)) {
        sources.push_back({slice.name, name, rows_of(values, slice.rows)});
      }
    }
    if (sources.empty()) sources.push_back({name, name, values});
    for (const Source& source : sources) {
      Group& group = groups_[group_name(source)];
      group.members.push_back(source);
      output_.plan_layer({.name = source.layer, .weight = outline_of(source.values), .dtype = values.dtype()},
                         dialect_, [this, source, &group] { return quantized(source, group); });
    }
  }

  [[nodiscard]] std::string group_name(const Source& source) const {
    if (recipe_.format != Format::kNvfp4) return source.layer;
    return text("{} {}", fused_group(source.layer), leading(source.values.shape(), 2));
  }

  void note_split_groups() {
    std::set<std::string> fused;
    for (const auto& [name, group] : groups_) fused.insert(fused_group(group.members.front().layer));
    for (const Report::Dense& tensor : output_.report().dense) {
      if (!is_layer(tensor.name, tensor.shape) || !fused.contains(fused_group(tensor.name))) continue;
      output_.report().notes.push_back(
          text("engines that fuse {:?} need all of it quantized, or none", fused_group(tensor.name)));
      return;
    }
  }

  /// Finds the group's largest magnitudes, and with them any value that is not finite.
  void scan(Group& group, const Source& next) const {
    group.largest.resize(static_cast<size_t>(matrix_count(next.values.shape())));
    for (const Source& member : group.members) {
      const std::vector<float> largest = largest_magnitudes(member.values, context_);
      for (size_t matrix = 0; matrix < largest.size(); ++matrix) {
        if (!is_finite(largest[matrix]))
          model_.raise({member.tensor, "holds NaN or infinity; mend it, or leave it as it is with --skip"});
        group.largest[matrix] = greater(group.largest[matrix], largest[matrix]);
      }
      if (member.layer != next.layer) release_pages(member.values);
    }
  }

  Layer quantized(const Source& source, Group& group) {
    if (group.largest.empty()) scan(group, source);
    QuantizeOptions options = options_;
    if (recipe_.format == Format::kNvfp4) {
      std::vector<float> scales = group.largest;
      for (float& scale : scales) scale = Nvfp4::global_for(scale, options.global_scale_divides);
      options.global_scale = float_tensor(scales, leading(source.values.shape(), 2));
    }
    Layer layer{
        .name = source.layer,
        .weight = quantize_in_chunks(source.values, recipe_.format, options, recipe_.device, context_),
        .dtype = source.values.dtype()};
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
