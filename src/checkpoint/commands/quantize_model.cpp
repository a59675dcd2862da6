#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/commands/calibrated.hpp"
#include "checkpoint/commands/delivery.hpp"
#include "checkpoint/health.hpp"
#include "checkpoint/inputs.hpp"
#include "checkpoint/store.hpp"
#include "core/shape.hpp"
#include "models/choice.hpp"
#include "models/scales.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

/// A format, with the options that all of a model's layers in it get.
struct Encoding {
  Format format;
  QuantizeOptions options;
};

/// A weight to be quantized: one of the source's tensors, or one expert's rows of it.
struct Source {
  std::string layer;
  std::string tensor;
  Tensor values;  ///< [out, in] or [experts, out, in].
  std::optional<RowRange> rows;
};

class Quantizer {
 public:
  Quantizer(const Model& model, const Recipe& recipe, const Context& context)
      : model_(model),
        recipe_(recipe),
        context_(context),
        dialect_((recipe.dialect != nullptr ? *recipe.dialect
                                            : usual_dialect(recipe.format, model.architecture.model_type))
                     .version_for(!recipe.options.symmetric)),
        tables_(tables_to_pack(model, recipe)),
        inputs_(recipe.activations, dialect_, model.architecture) {
    add_encoding(recipe.format);
    for (const models::FormatRule& rule : recipe.rules) add_encoding(rule.format);
    for (const auto& [name, format] : tables_.formats) {
      check_holds(dialect_, name, model.dense.at(name).shape(), model.architecture);
      add_encoding(format);
    }
  }

  /// `output` must outlive this, and this must not move until it has been written.
  void plan(Output& output, const fs::path& scratch_file) {
    output_ = &output;
    order_ = {.source = model_.files.path, .result = scratch_file};
    std::vector<models::Candidate> candidates = all_tensors();
    const std::vector<Format> formats =
        models::choose_formats(candidates, model_.architecture, recipe_.format, recipe_.rules, recipe_.skip);
    for (size_t i = 0; i < candidates.size(); ++i)
      candidates[i].reason_to_keep = objection(candidates[i].name, encodings_.at(formats[i]));
    models::choose_layers(candidates, model_.architecture, recipe_.skip);
    for (size_t i = 0; i < candidates.size(); ++i) plan_tensor(std::move(candidates[i]), formats[i]);
    if (groups_.empty()) {
      std::set<std::string> reasons;
      for (const Report::Dense& tensor : output.report().dense) reasons.insert(tensor.reason);
      fail_in(model_.files.path, "it has no layer to quantize; what it has is left for these reasons: {}",
              fmt::join(reasons, "; "));
    }
    if (inputs_.refusal().empty()) return;
    if (!inputs_.is_granted_anywhere()) fail("--activations applies to no layer; {}", inputs_.refusal());
    output.report().notes.push_back(text("some layers keep exact activations; {}", inputs_.refusal()));
  }

 private:
  /// Layers that share a global scale.
  struct Group {
    const Encoding* encoding = nullptr;
    std::vector<Source> members;
    models::SharedScale scale;  ///< Empty until the first member's turn comes.
  };

  const Model& model_;
  const Recipe& recipe_;
  const Context& context_;
  const Dialect& dialect_;
  Tables tables_;
  InputsRequest inputs_;
  std::map<Format, Encoding> encodings_;
  Output* output_ = nullptr;
  ByName<Group> groups_;
  CalibrationOrder order_;
  std::optional<CalibratedWeights> calibrated_;  ///< Made once all else is known to be writable.

  [[nodiscard]] std::vector<models::Candidate> all_tensors() const {
    std::vector<models::Candidate> candidates;
    for (const auto& entry : model_.dense)
      candidates.push_back({entry.first, model_.oriented(entry.first).shape()});
    return candidates;
  }

  [[nodiscard]] BlockSize usual_block_size(Format format) const {
    if (models::takes_any_rectangle(format)) return dialect_.fp8_block_size;
    return {1, models::usual_group_size(format, all_tensors(), model_.architecture)};
  }

  [[nodiscard]] DType scale_dtype(const Tensor& values) const {
    return dialect_.has_float16_scales ? DType::kFloat16 : values.dtype();
  }

  void add_encoding(Format format) {
    QuantizeOptions options = format == recipe_.format
                                  ? recipe_.options
                                  : QuantizeOptions{.scale_rule = models::default_scale_rule(format)};
    options.global_scale_divides = facts_of(format).has_global_scale && dialect_.global_scale_divides;
    if (options.block_size == BlockSize{}) options.block_size = usual_block_size(format);
    // A shape that is whole blocks of any size, so that only the options are in question.
    Shape shape = {4096, options.block_size.cols > 0 ? 8 * options.block_size.cols : 4096};
    if (dialect_.stacks_experts) shape.insert(shape.begin(), 2);
    const std::string objection =
        dialect_.objection(outline("quantize", format, shape, DType::kBFloat16, options));
    if (!objection.empty()) fail("the dialect {} cannot hold these weights: {}", dialect_.name, objection);
    encodings_.emplace(format, Encoding{format, options});
  }

  [[nodiscard]] QuantizedTensor outline_of(const Tensor& values, const Encoding& encoding) const {
    QuantizedTensor q =
        outline("quantize", encoding.format, values.shape(), scale_dtype(values), encoding.options);
    if (q.global_scale) q.global_scale = Tensor(nullptr, DType::kFloat32, leading(q.shape, 2));
    return q;
  }

  /// Why a layer cannot be stored in this encoding and dialect. Empty if it can, or if it is no layer.
  [[nodiscard]] std::string objection(const std::string& name, const Encoding& encoding) const {
    const Tensor values = model_.oriented(name);
    if (!is_layer(name, values.shape())) return {};
    if (!is_floating(values.dtype())) return text("its type is {}", name_of(values.dtype()));
    if (values.numel() == 0) return "it is empty";
    if (values.shape().size() == 3 && !models::has_known_axes(name, model_.architecture, model_.dense))
      return "which of its axes holds the inputs is unknown";
    const QuantizedTensor q = outline_of(values, encoding);
    if (std::string reason = models::partial_blocks(q); !reason.empty()) return reason;
    // transformers infers the size of DeepSeek's blocks from their number, and so misreads short ones.
    const auto ends_short = [](int64_t length, int64_t block) {
      return length > block && length % block != 0;
    };
    if (&dialect_ == &kDeepSeek && (ends_short(row_count(q.shape), q.block_size.rows) ||
                                    ends_short(q.shape.back(), q.block_size.cols))) {
      return text("it is not whole blocks of {} x {}", q.block_size.rows, q.block_size.cols);
    }
    const std::string reason =
        dialect_.objection(outline_of(sources_of(name, values).front().values, encoding));
    return reason.empty() ? "" : text("{}: {}", dialect_.name, reason);
  }

  [[nodiscard]] std::vector<Source> sources_of(const std::string& name, const Tensor& values) const {
    std::vector<Source> sources;
    if (!dialect_.stacks_experts) {
      for (const ExpertSlice& slice : expert_slices(name, values.shape(), model_.architecture)) {
        sources.push_back({slice.name, name, rows_of(values, range_of(slice)), range_of(slice)});
      }
    }
    if (sources.empty()) sources.push_back({name, name, values});
    return sources;
  }

  [[nodiscard]] bool is_skipped(const std::string& name) const {
    return std::ranges::any_of(recipe_.skip, [&](const auto& pattern) { return matches(pattern, name); });
  }

  void plan_tensor(models::Candidate candidate, Format format) {
    const std::string& name = candidate.name;
    if (tables_.dropped.contains(name)) {
      output_->report().notes.push_back(text("{:?} is left out, as it is tied to the embedding", name));
      return;
    }
    if (const auto table = tables_.formats.find(name); table != tables_.formats.end()) {
      format = table->second;
      candidate.reason_to_keep = is_skipped(name) ? "--skip" : objection(name, encodings_.at(format));
    }
    if (!candidate.reason_to_keep.empty()) return output_->plan_copy(name, candidate.reason_to_keep);
    const Encoding& encoding = encodings_.at(format);
    const Tensor values = model_.oriented(name);
    const bool calibrates = recipe_.calibrate && code_bits(format) == 4 && !tables_.formats.contains(name);
    if (calibrates) {
      order_.layers[name] = format;
      order_.options[format] = encoding.options;
      order_.scale_dtype = scale_dtype(values);
    }
    for (const Source& source : sources_of(name, values)) {
      Group& group =
          groups_[facts_of(format).has_global_scale ? group_name(candidate, source) : source.layer];
      const size_t member = group.members.size();
      group.encoding = &encoding;
      group.members.push_back(source);
      Layer layer{
          .name = source.layer, .weight = outline_of(source.values, encoding), .dtype = values.dtype()};
      if (calibrates && has_activation_scale(format)) layer.input_scale = float_tensor({1}, {});
      inputs_.apply(layer);
      output_->plan_layer(layer, dialect_,
                          [this, member, &group] { return quantized(group.members[member], group); });
    }
  }

  [[nodiscard]] static std::string group_name(const models::Candidate& whole, const Source& source) {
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

  [[nodiscard]] bool has_activation_scale(Format format) const {
    return recipe_.activation_scales && facts_of(format).has_global_scale;
  }

  std::optional<Layer> calibrated(const Source& source, const Encoding& encoding) {
    if (!order_.layers.contains(source.tensor)) return {};
    if (!calibrated_) calibrated_.emplace(recipe_, order_);
    std::optional<Layer> layer =
        calibrated_->find(source.tensor, outline_of(model_.oriented(source.tensor), encoding));
    if (layer) {
      if (source.rows) layer->weight = rows_of(layer->weight, *source.rows);
    } else if (has_activation_scale(encoding.format)) {
      model_.raise({source.tensor, "is not run on text, so it has no activation scale; give it to --skip"});
    } else {
      output_->report().uncalibrated.push_back(source.layer);
    }
    return layer;
  }

  Layer rounded_to_nearest(const Source& source, const Group& group) const {
    auto [format, options] = *group.encoding;
    if (facts_of(format).has_global_scale) {
      options.global_scale =
          float_tensor(group.scale.values(options.global_scale_divides), leading(source.values.shape(), 2));
    }
    return {.weight = quantize_in_chunks(source.values, format, options, scale_dtype(source.values),
                                         recipe_.device, context_)};
  }

  Layer quantized(const Source& source, Group& group) {
    if (group.scale.empty()) scan(group, source);
    std::optional<Layer> found = calibrated(source, *group.encoding);
    Layer layer = found ? *std::move(found) : rounded_to_nearest(source, group);
    layer.name = source.layer;
    layer.dtype = source.values.dtype();
    inputs_.apply(layer);
    if (dialect_.has_float16_scales && count_non_finite(layer.weight.scales) > 0)
      model_.raise({source.tensor, "has values too large for scales in float16; use compressed-tensors"});
    output_->report().add(layer, dialect_, deviation_in_chunks(source.values, layer.weight, context_));
    release_pages(source.values);
    return layer;
  }
};

}  // namespace

Report quantize_model(const fs::path& source, const Destination& destination, const Recipe& recipe,
                      const Context& context, const Progress& progress) {
  std::vector<Model> models;
  for (const fs::path& path : models_to_quantize(source, recipe)) {
    Model& model = models.emplace_back(read_model(path));
    if (!model.layers.empty())
      fail_in(path,
              "it is already quantized; start from the original, or from `nybble convert --to bfloat16`");
    record_transposed(model);
  }
  check_recipe(recipe, models);
  if (recipe.calibrate && (models[0].files.path != source || !os::is_folder(source)))
    fail_in(source, "--calibrate needs the folder of a model that reads text, with its config and tokenizer");
  std::optional<Delivery> delivery;  // It outlives the quantizers, which map its scratch file.
  std::deque<Quantizer> quantizers;
  for (const Model& model : models) quantizers.emplace_back(model, recipe, context);
  delivery.emplace(source, models, destination);
  for (size_t i = 0; i < models.size(); ++i)
    quantizers[i].plan(delivery->output_for(i), delivery->scratch_file());
  return delivery->write(progress);
}

}  // namespace nybble::checkpoint
