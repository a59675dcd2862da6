#include "checkpoint/commands/output.hpp"

#include <algorithm>

#include "checkpoint/readers.hpp"
#include "checkpoint/store.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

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
  quantized.push_back({layer.name, dialect.name, without_memory(layer.weight), deviation});
}

Output::Output(const Model& source, const Destination& destination)
    : source_(source),
      shard_bytes_(destination.shard_bytes),
      staging_(destination.folder, source.files, destination.overwrite) {
  report_.source_bytes = total_bytes(source.files.contents.tensors);
}

void Output::plan(const Tensors& layout, int64_t weights, Step step) {
  const int64_t bytes = total_bytes(layout);
  if (shards_.empty() || shards_.back().bytes + bytes > shard_bytes_) {
    shards_.push_back({.layout = {.metadata = source_.files.contents.metadata}});
    shards_.back().layout.metadata["format"] = "pt";
  }
  Shard& shard = shards_.back();
  for (const auto& [name, tensor] : layout) {
    if (!shard_of_.emplace(name, shards_.size() - 1).second) {
      source_.raise({name, "would be written twice, as itself and as part of a layer; remove it"});
    }
    shard.layout.tensors[name] = without_memory(tensor);
  }
  shard.bytes += bytes;
  shard.steps.emplace_back(weights, std::move(step));
  weights_ += weights;
  report_.bytes += bytes;
}

void Output::plan_copy(const std::string& name, std::string reason) {
  const Tensor& tensor = source_.dense.at(name);
  plan({{name, tensor}}, tensor.numel(),
       [name, &tensor](SafetensorsWriter& shard) { stream_into(shard, name, tensor); });
  const ByName<StoredType>& sub_byte = source_.files.contents.sub_byte;
  if (sub_byte.contains(name)) shards_.back().layout.sub_byte[name] = sub_byte.at(name);
  copied_[name] = tensor;
  report_.dense.push_back({name, tensor.dtype(), tensor.shape(), std::move(reason)});
}

void Output::plan_layer(const Layer& layer, const Dialect& dialect, std::function<Layer()> compute) {
  dialect_ = &dialect;
  layers_.push_back(layer);
  layers_.back().weight = without_memory(layer.weight);
  plan(dialect.store(layers_.back()), checked_numel(layer.weight.shape),
       [&dialect, compute = std::move(compute)](SafetensorsWriter& shard) {
         for (const auto& [name, tensor] : dialect.store(compute())) stream_into(shard, name, tensor);
       });
}

void Output::write_shards(const Progress& progress) {
  const auto file_name = [&](size_t shard) {
    return shards_.size() == 1 ? kWeightsFile
                               : text("model-{:05}-of-{:05}.safetensors", shard + 1, shards_.size());
  };
  int64_t done = 0;
  for (size_t index = 0; index < shards_.size(); ++index) {
    SafetensorsWriter writer(staging_.folder() / file_name(index), lay_out(shards_[index].layout));
    for (const auto& [weights, step] : shards_[index].steps) {
      step(writer);
      done += weights;
      if (progress) progress(static_cast<double>(done + 1) / static_cast<double>(weights_ + 1));
    }
    writer.finish();
  }
  if (shards_.size() == 1) return;
  Json index = {{"metadata", {{"total_size", report_.bytes}}}};
  for (const auto& [name, shard] : shard_of_) index["weight_map"][name] = file_name(shard);
  write_json(staging_.folder() / kIndexFile, index);
}

void Output::write_configs(Json quantization) {
  Json config = source_.files.config;
  if (dialect_ != nullptr) {
    std::ranges::move(reader_notes(layers_, copied_, *dialect_, source_.architecture),
                      std::back_inserter(report_.notes));
    if (quantization.is_null())
      quantization = quantization_config(*dialect_, layers_, copied_, source_.architecture);
    if (const Json cache = modelopt_cache_algorithm(source_.files.quantization);
        dialect_ == &kModelOpt && !cache.is_null()) {
      quantization["kv_cache_quant_algo"] = cache;
    }
    config["quantization_config"] = quantization;
    if (dialect_ == &kModelOpt)
      write_json(staging_.folder() / kModelOptConfigFile, modelopt_side_config(quantization));
  }
  write_json(staging_.folder() / kConfigFile, config);
}

void Output::copy_side_files() {
  const SideFiles sides = side_files(source_.files);
  for (const fs::path& file : sides.wanted) {
    fs::create_directories((staging_.folder() / file).parent_path());
    write_file(staging_.folder() / file, map_file(source_.files.path / file).bytes);
  }
  std::vector<std::string> left;
  left.reserve(sides.unwanted.size());
  for (const fs::path& file : sides.unwanted) left.push_back(printable(file.native()));
  if (!left.empty())
    report_.notes.push_back(
        text("not copied, being other weights or broken links: {}", fmt::join(left, ", ")));
}

Report Output::write(const Progress& progress, const Json& quantization) {
  // The small files go first, so that their faults cost no time.
  write_configs(quantization);
  copy_side_files();
  write_shards(progress);
  staging_.commit();
  return std::move(report_);
}

}  // namespace nybble::checkpoint
