#include "checkpoint/commands/output.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/files/side_files.hpp"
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

void Report::add(const Layer& layer, const Dialect& dialect, std::optional<Deviation> deviation) {
  const QuantizedTensor& q = layer.weight;
  quantized.push_back({layer.name, dialect.name, q.format, q.shape, q.block_size, q.nested_scales.has_value(),
                       q.zero_points.has_value(), q.group_index.has_value(), nbytes(q), deviation});
}

Output::Output(const Model& source, const Destination& destination)
    : source_(source),
      shard_bytes_(destination.shard_bytes),
      staging_(destination.folder, source.files, destination.overwrite),
      privacy_(staging_.destination()),
      watch_(source.files.watch),
      metadata_(source.files.contents.metadata) {
  refuse_adapter(source.files);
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
  return shards_.size() == 1 ? kWeightsFile
                             : text("model-{:05}-of-{:05}.safetensors", shard + 1, shards_.size());
}

void Output::write_index() {
  const auto shard_of = std::exchange(shard_of_, {});
  if (shards_.size() == 1) return;
  Json index = {{"metadata", {{"total_size", report_.bytes}}}};
  for (const auto& [name, shard] : shard_of) index["weight_map"][std::string(name)] = shard_name(shard);
  write_json(staging_.folder() / kIndexFile, index);
  os::restrict_to(audience_, staging_.folder() / kIndexFile);
}

void Output::write_shards(const Progress& progress) {
  // Often enough to stop soon after the source changes, and seldom enough to cost nothing.
  constexpr int64_t kWeightsBetweenChecks = int64_t{1} << 26;
  int64_t done = 0;
  int64_t checked = 0;
  for (size_t index = 0; index < shards_.size(); ++index) {
    const fs::path file = staging_.folder() / shard_name(index);
    SafetensorsWriter writer(file, std::move(shards_[index].layout));
    os::restrict_to(audience_, file);
    for (size_t step = 0; step < shards_[index].steps; ++step, planned_.pop_front()) {
      planned_.front().step(writer);
      done += planned_.front().weights;
      if (done - checked >= kWeightsBetweenChecks) {
        watch_.check();
        checked = done;
      }
      if (progress) progress(static_cast<double>(done + 1) / static_cast<double>(weights_ + 1));
    }
    writer.finish();
  }
}

void Output::write_configs(Json quantization) {
  Json config = source_.files.config;
  if (dialect_ != nullptr) {
    std::ranges::move(reader_notes(layers_, copied_, *dialect_, source_.architecture),
                      std::back_inserter(report_.notes));
    report_.engine_notes = engine_notes(layers_, *dialect_, source_.architecture);
    if (quantization.is_null())
      quantization = quantization_config(*dialect_, layers_, copied_, source_.architecture);
    quantization.update(cache_settings(source_.files.quantization, *dialect_));
    config["quantization_config"] = quantization;
    const auto write_side_config = [&](const char* name, const Json& fields) {
      write_json(staging_.folder() / name, fields);
      os::restrict_to(audience_, staging_.folder() / name);
    };
    if (dialect_ == &kModelOpt) write_side_config(kModelOptConfigFile, modelopt_side_config(quantization));
    if (dialect_->method == kGptq.method) write_side_config(kGptqConfigFile, quantization);
  }
  write_json(staging_.folder() / kConfigFile, config);
  const fs::path& original = source_.files.config_file;
  os::restrict_to(original.empty() ? audience_ : privacy_.audience_of(original),
                  staging_.folder() / kConfigFile);
}

void Output::copy_side_files(const Progress& progress) {
  const fs::path& source = source_.files.path;
  if (!fs::is_directory(source)) return;
  std::set<fs::path> used;
  for (const fs::path& file : watch_.paths()) used.insert(file.lexically_relative(source));
  const SideFiles sides = side_files(source);
  for (const std::string& fault : sides.faults) {
    report_.notes.push_back(
        text("{}; mend it, since any code or folder that it names was not copied", fault));
  }
  for (const fs::path& file : sides.files) {
    if (!used.insert(file).second) continue;
    fs::path folder;
    for (const fs::path& part : file.parent_path()) {
      folder /= part;
      fs::create_directory(staging_.folder() / folder);
      os::restrict_to(privacy_.audience_of(source / folder), staging_.folder() / folder);
    }
    watch_.add(source / file);
    copy_side_file(source / file, staging_.folder() / file, [&] {
      if (progress) progress(0);
    });
    os::restrict_to(privacy_.audience_of(source / file), staging_.folder() / file);
  }
  std::vector<fs::path> left = other_entries(source, used);
  // What git and the hub's client keep for themselves is nobody's loss.
  std::erase_if(left, [](const fs::path& entry) {
    return entry == ".git" || entry == ".gitattributes" || entry == ".cache";
  });
  note_entries("not copied, as they are not among the model's own files", left);
}

void Output::note_entries(std::string_view what, const std::vector<fs::path>& entries) {
  std::vector<std::string> names;
  for (const fs::path& entry : entries) names.push_back(printable(entry.string()));
  if (!names.empty()) report_.notes.push_back(text("{}: {}", what, fmt::join(names, ", ")));
}

Report Output::write(const Progress& progress, const Json& quantization) {
  watch_.check_after([&] {
    for (const fs::path& shard : source_.files.shards) audience_ &= privacy_.audience_of(shard);
    os::restrict_to(privacy_.audience_of(source_.files.path), staging_.folder());
    // The weights go last, so that any other fault costs no time.
    write_configs(quantization);
    divide_into_shards();
    write_index();
    copy_side_files(progress);
    staging_.check();
    write_shards(progress);
  });
  note_entries("left as they were in the destination", staging_.commit());
  return std::move(report_);
}

}  // namespace nybble::checkpoint
