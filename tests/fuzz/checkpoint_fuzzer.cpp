// Reads its input as a safetensors file whose metadata holds the model's config, and decodes and stores each
// layer that it finds. Anything but an Error is a fault. docs/testing.md says how to run it.
//
// Few random edits leave a header consistent with its data, so half of the mutations edit the model instead
// and write it out again. They start from a layer in each dialect, so no corpus is needed.

#include <random>

#include "checkpoint/health.hpp"
#include "checkpoint/model.hpp"
#include "checkpoint/store.hpp"
#include "core/shape.hpp"
#include "formats/block_formats.hpp"
#include "nybble/ops.hpp"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace nybble::checkpoint {
namespace {

Safetensors parse(const uint8_t* data, size_t size) {
  return parse_safetensors({{reinterpret_cast<const char*>(data), size}}, "input");
}

void exercise(const Safetensors& file) {
  ModelFiles files{.contents = file};
  if (file.metadata.contains("config"))
    files.config = parse_python_object(file.metadata.at("config"), "config");
  files.quantization = take_quantization(files.config);
  const Model model = assemble(files);
  for (const auto& [name, tensor] : model.dense) {
    why_dense(model, name);
    static_cast<void>(model.oriented(name).to({}));
  }
  for (const auto& [name, layer] : model.layers) {
    faults_in_values(layer);
    dequantize(layer.loaded().weight, DType::kFloat32, {.threads = 1});
    for (const Dialect* dialect : kDialects) {
      try {
        const Dialect& version = dialect->version_for(layer.weight.zero_points.has_value());
        // `convert` plans with the layer as it was found, and writes it once it is loaded.
        for (const Layer& form : {layer, layer.loaded()}) {
          const std::vector<Layer> layers = layers_to_store(form, version, model.architecture);
          for (const Layer& each : layers) version.store(each);
          dump(quantization_config(version, layers, model.dense, model.architecture));
        }
      } catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): it cannot hold this layer.
      }
    }
  }
}

Tensor zeros(DType dtype, const Shape& shape) {
  Tensor tensor = Tensor::empty(dtype, shape);
  std::fill_n(tensor.data<char>(), tensor.nbytes(), 0);
  return tensor;
}

Tensor alternating_groups(const Shape& shape) {
  Tensor groups = zeros(DType::kInt32, shape);
  for (int64_t i = 0; i < groups.numel(); i += 2) groups.data<int32_t>()[i] = 1;
  return groups;
}

QuantizedTensor sample_weight(std::minstd_rand& random, const Shape& shape) {
  constexpr std::array kFormats = {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8, Format::kNf4,
                                   Format::kFp8,   Format::kInt4,  Format::kInt8};
  const Format format = kFormats.at(random() % kFormats.size());
  QuantizeOptions options{
      .block_size = format == Format::kFp8 && random() % 2 == 0 ? BlockSize{2, 16} : BlockSize{},
      .double_quant = format == Format::kNf4 && random() % 2 == 0};
  if (has_integer_codes(format)) {
    options.symmetric = random() % 2 == 0;
    if (random() % 4 != 0) options.block_size = {1, 32};
    if (options.block_size.cols == 32 && random() % 2 == 0)
      options.group_index = alternating_groups(appended(leading(shape, 2), shape.back()));
  }
  return quantize(zeros(DType::kBFloat16, shape), format, options);
}

/// Floating layers in the layouts that nybble only reads.
StoredModel foreign_floats(std::minstd_rand& random) {
  const Tensor codes = zeros(DType::kFloat8E4M3, {8, 64});
  const Tensor pairs = zeros(DType::kUInt8, {8, 32});
  const Tensor one = float_tensor({1}, {});
  const auto marker = [](std::string_view json) {
    return Tensor(json.data(), DType::kUInt8, {std::ssize(json)});
  };
  const std::array<StoredModel, 8> samples = {{
      {{{"m.weight", codes}, {"m.weight_scale_inv", zeros(DType::kUInt8, {8, 2})}},
       R"({"quant_method":"mxfp8","weight_block_size":[1,32]})"},
      {{{"m.weight", codes},
        {"m.weight_scale", zeros(DType::kFloat32, {8, 1})},
        {"m.experts.down_proj", zeros(DType::kFloat8E4M3, {2, 8, 4})},
        {"m.experts.down_proj_scale", zeros(DType::kFloat32, {2, 4, 1})}},
       R"({"quant_method":"fbgemm_fp8"})"},
      {{{"m.weight", codes},
        {"m.scale", zeros(DType::kFloat8E8M0, {1, 1})},
        {"n.weight", zeros(DType::kInt8, {8, 32})},
        {"n.scale", zeros(DType::kFloat8E8M0, {8, 2})}},
       R"({"quant_method":"fp8","weight_block_size":[128,128]})"},
      {{{"m.weight", pairs},
        {"m.weight_scale", zeros(DType::kFloat8E4M3, {8, 4})},
        {"m.weight_scale_2", one},
        {"m.input_scale_2", one}},
       R"({"quant_method":"quark","global_quant_config":{"weight":[{"dtype":"fp4","qscheme":"per_group",)"
       R"("ch_axis":-1,"group_size":16},{"dtype":"fp8_e4m3","qscheme":"per_tensor","is_scale_quant":true}]}})"},
      {{{"m.weight", zeros(DType::kInt32, {64, 1})},
        {"m.weight_scale", zeros(DType::kFloat16, {2, 8})},
        {"m.weight_zero_point", zeros(DType::kInt32, {2, 1})},
        {"n.weight", codes},
        {"n.weight_scale", one}},
       R"({"quant_method":"quark","export":{"pack_method":"reorder"},"global_quant_config":{"weight":)"
       R"({"dtype":"uint4","qscheme":"per_group","ch_axis":-1,"group_size":32}}})"},
      {{{"m.weight", pairs},
        {"m.weight_scale", zeros(DType::kFloat8E4M3, {128, 4})},
        {"m.weight_scale_2", one},
        {"m.comfy_quant", marker(R"({"format":"nvfp4"})")}},
       "null"},
      {{{"m.weight", codes},
        {"m.weight_scale", zeros(DType::kUInt8, {128, 4})},
        {"m.comfy_quant", marker(R"({"format":"mxfp8"})")}},
       "null"},
      {{{"m.weight", zeros(DType::kInt8, {8, 64})},
        {"m.weight_scale", one},
        {"m.comfy_quant", marker(R"({"format":"int8_tensorwise"})")}},
       "null"},
  }};
  return samples.at(random() % samples.size());
}

/// Integer layers in the layouts that nybble does not write from a model in memory.
StoredModel foreign_integers(std::minstd_rand& random) {
  const Tensor bytes = zeros(DType::kInt8, {8, 64});
  switch (random() % 3) {
    case 0:
      return {{{"m.weight", bytes},
               {"m.SCB", zeros(DType::kFloat32, {8})},
               {"m.weight_format", zeros(DType::kUInt8, {})}},
              R"({"quant_method":"bitsandbytes"})"};
    case 1:
      return {{{"m.weight", bytes},
               {"m.weight_scale", zeros(DType::kFloat16, {8, 2})},
               {"m.weight_zero_point", zeros(DType::kInt8, {8, 2})},
               {"m.weight_g_idx", alternating_groups({64})}},
              text(R"({{"quant_method":"compressed-tensors","config_groups":{{"g":{{"weights":)"
                   R"({{"type":"int","num_bits":{},"symmetric":false,"group_size":32}}}}}}}})",
                   random() % 2 == 0 ? 4 : 8)};
    default:
      return {{{"m.qweight", zeros(DType::kInt32, {8, 8})},
               {"m.qzeros", zeros(DType::kInt32, {2, 1})},
               {"m.scales", zeros(DType::kFloat16, {2, 8})}},
              R"({"quant_method":"auto-round","packing_format":"auto_round:auto_gptq",)"
              R"("extra_config":{"m":{"bits":4,"group_size":32}}})"};
  }
}

StoredModel own_sample(std::minstd_rand& random) {
  const bool experts = random() % 2 == 0;
  const int64_t rows = random() % 2 == 0 ? 3 : 8;
  Checkpoint model = {{experts ? "m.experts.gate_up_proj" : "m.q_proj.weight",
                       sample_weight(random, experts ? Shape{2, 4, 64} : Shape{rows, 64})}};
  if (random() % 2 == 0) model["m.q_proj.input_scale"] = zeros(DType::kFloat32, {});
  return store_model(model, "{}", kDialects.at(random() % kDialects.size())->name);
}

Safetensors sample(std::minstd_rand& random) {
  const StoredModel stored = random() % 8 != 0   ? own_sample(random)
                             : random() % 4 == 0 ? foreign_integers(random)
                                                 : foreign_floats(random);
  const std::string config =
      text(R"({{"model_type":"qwen3_moe","quantization_config":{}}})", stored.quantization_config);
  return {.tensors = stored.tensors, .metadata = {{"config", config}}};
}

std::string mutated(std::string bytes, size_t growth) {
  const size_t size = bytes.size();
  bytes.resize(size + growth);
  if (!bytes.empty())
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
  return bytes;
}

void edit(Safetensors& file, std::minstd_rand& random) {
  file.sub_byte.clear();
  const auto [name, tensor] =
      *std::next(file.tensors.begin(), static_cast<int64_t>(random() % file.tensors.size()));
  Shape shape = tensor.shape();
  switch (random() % 7) {
    case 0:
      file.tensors.erase(name);
      break;
    case 1:
      file.tensors[mutated(name, 16)] = tensor;
      break;
    case 2:
      file.tensors[name] =
          zeros(static_cast<DType>(random() % (static_cast<int>(DType::kComplex64) + 1)), shape);
      break;
    case 3:
      shape.resize(random() % 5, 1);
      if (!shape.empty()) shape[random() % shape.size()] = static_cast<int64_t>(random() % 34);
      if (checked_numel(shape) < 4096) file.tensors[name] = zeros(tensor.dtype(), shape);
      break;
    case 4:
      file.metadata["config"] = mutated(file.metadata["config"], 16);
      break;
    default: {
      const std::string bytes = mutated({tensor.data<char>(), static_cast<size_t>(tensor.nbytes())}, 4);
      file.tensors[name] = zeros(
          tensor.dtype(), shape.size() == 1 ? Shape{std::ssize(bytes) / size_of(tensor.dtype())} : shape);
      std::copy_n(bytes.begin(), lesser(std::ssize(bytes), file.tensors[name].nbytes()),
                  file.tensors[name].data<char>());
    }
  }
}

std::string serialized(const Safetensors& file) {
  SafetensorsLayout layout(file.metadata);
  for (const auto& [name, tensor] : file.tensors) {
    layout.add(name, tensor, file.sub_byte.contains(name) ? &file.sub_byte.at(name) : nullptr);
  }
  const std::string header = layout.place();
  std::string bytes = header + std::string(static_cast<size_t>(layout.data_bytes()), '\0');
  for (const auto& [name, tensor] : file.tensors) {
    std::copy_n(tensor.data<char>(), tensor.nbytes(),
                bytes.begin() + std::ssize(header) + layout.slots().at(name).begin);
  }
  return bytes;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    exercise(parse(data, size));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  std::minstd_rand random(seed);
  try {
    if (random() % 2 == 0) {
      Safetensors file = random() % 32 == 0 ? sample(random) : parse(data, size);
      if (!file.tensors.empty() && random() % 8 != 0) edit(file, random);
      const std::string bytes = serialized(file);
      if (bytes.size() <= capacity) return static_cast<size_t>(std::ranges::copy(bytes, data).out - data);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is no model to edit.
  }
  return LLVMFuzzerMutate(data, size, capacity);
}

}  // namespace nybble::checkpoint
