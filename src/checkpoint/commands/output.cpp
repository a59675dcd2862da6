#include "checkpoint/commands/output.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/readers.hpp"
#include "checkpoint/store.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

/// A reader maps every shard, and Linux allows a process 65,530 mappings.
constexpr size_t kMaxShards = 50'000;

/// An adapter's matrices look like layers, but no loader could use them quantized.
void refuse_adapter(const ModelFiles& source) {
  if (source.shards.size() == 1 && source.shards.front().filename() == kAdapterFile) {
    fail_in(source.path,
            "it is an adapter, not a model; give the base model, or merge the adapter into it first");
  }
}

Tensor without_memory(const Tensor& tensor) { return {nullptr, tensor.dtype(), tensor.shape()}; }

QuantizedTensor without_memory(QuantizedTensor q) {
  for_each_part(q, [](std::string_view, Tensor& part) { part = without_memory(part); });
  return q;
}

/// Writes a mapped tensor in pieces, and releases each.
void stream_into(SafetensorsWriter& shard, std::string_view name, const Tensor& tensor) {
  constexpr int64_t kPieceBytes = int64_t{1} << 24;
  for (int64_t offset = 0; offset < tensor.nbytes(); offset += kPieceBytes) {
    const Tensor piece =
        view_as(tensor, DType::kUInt8, {lesser(kPieceBytes, tensor.nbytes() - offset)}, offset);
    shard.append(name, piece);
    release_pages(piece);
  }
}

}  // namespace

Output::Output(const Model& source, fs::path folder, int64_t shard_bytes, const Privacy& privacy)
    : source_(source),
      folder_(std::move(folder)),
      shard_bytes_(shard_bytes),
      privacy_(privacy),
      metadata_(source.files.contents.metadata) {
  refuse_adapter(source.files);
  // These describe the source's layers, and would mislead readers of the new ones.
  for (const char* key : {kHeaderConfigKey, kLayerMarkersKey}) metadata_.erase(key);
  metadata_["format"] = "pt";
  if (SafetensorsLayout(metadata_).header_bound() > kMaxJsonBytes / 2) {
    fail_in(source_.files.path,
            "its metadata, which every shard repeats, takes more than the limit of {} bytes",
            kMaxJsonBytes / 2);
  }
  report_.source_bytes = total_bytes(source.files.contents.tensors);
}

void Output::start_shard() {
  if (shards_.size() == kMaxShards)
    fail("--shard-size {} gives more than the limit of {} shards; raise it", shard_bytes_, kMaxShards);
  shards_.push_back({.layout = SafetensorsLayout(metadata_)});
}

void Output::add_to_shard(const Tensors& layout) {
  const ByName<StoredType>& sub_byte = source_.files.contents.sub_byte;
  const int64_t bytes = total_bytes(layout);
  const auto header_has_room = [&] { return shards_.back().layout.has_room_for(layout); };
  if (shards_.empty() || shards_.back().bytes + bytes > shard_bytes_ || !header_has_room()) {
    start_shard();
    if (!header_has_room()) {
      fail_in(source_.files.path, "a tensor's name is too long for a header, whose limit is {} bytes",
              kMaxJsonBytes);
    }
  }
  Shard& shard = shards_.back();
  for (const auto& [name, tensor] : layout) {
    const auto stored_as = copied_.contains(name) ? sub_byte.find(name) : sub_byte.end();
    const std::string& kept_name =
        shard.layout.add(name, tensor, stored_as == sub_byte.end() ? nullptr : &stored_as->second);
    if (!shard_of_.emplace(kept_name, shards_.size() - 1).second) {
      source_.raise({name, "would be written twice, as itself and as part of a layer; remove it"});
    }
  }
  shard.bytes += bytes;
  ++shard.steps;
  report_.bytes += bytes;
}

void Output::plan(const Tensors& layout, int64_t weights, Step step) {
  planned_.push_back({[layout] { return layout; }, weights, std::move(step)});
}

void Output::plan_copy(const std::string& name, std::string reason) {
  const auto& entry = *source_.dense.find(name);
  const Tensor& tensor = entry.second;
  planned_.push_back({[&entry] { return Tensors{entry}; }, tensor.numel(),
                      [&entry](SafetensorsWriter& shard) { stream_into(shard, entry.first, entry.second); }});
  copied_[name] = tensor;
  report_.dense.push_back({name, tensor.dtype(), tensor.shape(), std::move(reason)});
}

void Output::plan_layer(const Layer& layer, const Dialect& dialect, std::function<Layer()> compute) {
  dialect_ = &dialect;
  layers_.push_back(layer);
  layers_.back().weight = without_memory(layer.weight);
  planned_.push_back({[this, index = layers_.size() - 1] { return dialect_->store(layers_[index]); },
                      checked_numel(layer.weight.shape),
                      [&dialect, compute = std::move(compute)](SafetensorsWriter& shard) {
                        const Layer whole = compute();
                        for (const auto& [name, tensor] : dialect.store(whole))
                          stream_into(shard, name, tensor);
                        release_pages(whole.weight);
                      }});
}

void Output::divide_into_shards() {
  for (Planned& each : planned_) {
    add_to_shard(std::exchange(each.layout, {})());
    weights_ += each.weights;
  }
  // Their memory is better spent on the report.
  layers_ = std::vector<Layer>();
  copied_.clear();
}

std::string Output::shard_name(size_t shard) const {
  const WeightNames& names = source_.files.weight_names();
  return shards_.size() == 1 ? names.single() : names.shard(shard + 1, shards_.size());
}

void Output::write_index() {
  const auto shard_of = std::exchange(shard_of_, {});
  if (shards_.size() == 1) return;
  Json index = {{"metadata", {{"total_size", report_.bytes}}}};
  for (const auto& [name, shard] : shard_of) index["weight_map"][std::string(name)] = shard_name(shard);
  const fs::path file = folder_ / source_.files.weight_names().index();
  write_json(file, index);
  os::restrict_to(audience_, file);
}

void Output::write_shards(const std::function<void(int64_t weights)>& after_step) {
  for (size_t index = 0; index < shards_.size(); ++index) {
    const fs::path file = folder_ / shard_name(index);
    SafetensorsWriter writer(file, std::move(shards_[index].layout));
    os::restrict_to(audience_, file);
    for (size_t step = 0; step < shards_[index].steps; ++step, planned_.pop_front()) {
      planned_.front().step(writer);
      after_step(planned_.front().weights);
    }
    writer.finish();
  }
}

void Output::write_configs() {
  Json config = source_.files.config;
  if (dialect_ != nullptr) {
    std::ranges::move(reader_notes(layers_, copied_, *dialect_, source_.architecture),
                      std::back_inserter(report_.notes));
    if (!source_.architecture.is_diffusers)
      report_.engine_notes = engine_notes(layers_, *dialect_, source_.architecture);
    Json quantization = quantization_.is_null()
                            ? quantization_config(*dialect_, layers_, copied_, source_.architecture)
                            : quantization_;
    quantization.update(cache_settings(source_.files.quantization, *dialect_));
    config["quantization_config"] = quantization;
    const auto write_side_config = [&](const char* name, const Json& fields) {
      write_json(folder_ / name, fields);
      os::restrict_to(audience_, folder_ / name);
    };
    if (dialect_ == &kModelOpt) write_side_config(kModelOptConfigFile, modelopt_side_config(quantization));
    if (dialect_->method == kGptq.method) write_side_config(kGptqConfigFile, quantization);
  }
  write_json(folder_ / kConfigFile, config);
  const fs::path& original = source_.files.config_file;
  os::restrict_to(original.empty() ? audience_ : privacy_.audience_of(original), folder_ / kConfigFile);
}

void Output::write_configs_and_index() {
  for (const fs::path& shard : source_.files.shards) audience_ &= privacy_.audience_of(shard);
  os::create_folders(folder_);
  os::restrict_to(privacy_.audience_of(source_.files.path), folder_);
  write_configs();
  divide_into_shards();
  write_index();
}

}  // namespace nybble::checkpoint
