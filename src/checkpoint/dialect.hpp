#pragma once

// A dialect is one library's way to store quantized layers: names for the parts, and a quantization config.
// Each has one adapter under dialects/.

#include <array>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/files/safetensors.hpp"
#include "checkpoint/schemes.hpp"
#include "models/families.hpp"
#include "nybble/quantized.hpp"

namespace nybble::checkpoint {

struct Dialect;
struct ModelFiles;

// Keys of the safetensors header, under which a file without a config.json describes its layers.
inline constexpr const char* kHeaderConfigKey = "quantization_config";
inline constexpr const char* kLayerMarkersKey = "_quantization_metadata";

/// Something wrong with one tensor.
struct Fault {
  std::string tensor;
  std::string cause;  ///< Follows the tensor's name in a sentence.
};

/// A quantized layer, whatever its dialect.
struct Layer {
  std::string name;                ///< Of the parameter that it replaces.
  QuantizedTensor weight;          ///< [out, in] or [experts, out, in], on the CPU.
  DType dtype = DType::kBFloat16;  ///< Of the weight before it was quantized, where that is known.
  /// The calibrated scale of its activations. It divides if the weight's global scale does.
  std::optional<Tensor> input_scale;
  std::optional<Tensor> input_zero_point;  ///< Beside that, for asymmetric integers.
  Inputs inputs;
  const Dialect* dialect = nullptr;  ///< The one that it was read from.
  /// Set if the files hold a part in another layout than nybble's. That part of `weight` then has no memory,
  /// and this computes the whole weight, so that a command need hold only one layer at a time.
  std::function<QuantizedTensor()> repack;
  std::vector<Tensor> repacked_from;    ///< The files' tensors, if there is `repack`.
  std::optional<Tensor> stored_codes;   ///< In the files' layout, if `weight.codes` is FP8 without memory.
  std::optional<Tensor> stored_scales;  ///< In the files' layout, if `weight.scales` has no memory.
  std::vector<Fault> hazards;           ///< What nybble reads rightly, but other engines would not.

  /// Every value that a block scale has, without repacking. It may be nested or swizzled as the weight says.
  [[nodiscard]] const Tensor& scale_values() const { return stored_scales ? *stored_scales : weight.scales; }

  [[nodiscard]] bool quantizes_inputs() const { return input_scale || inputs.are_dynamic; }

  /// What engines round its activations to, if that has 8 bits.
  [[nodiscard]] Activations input_type() const;

  /// A stored scale settles what the config leaves open.
  [[nodiscard]] bool has_certain_inputs() const { return input_scale || !inputs.are_uncertain; }

  /// Releases the pages of everything that `faults_in_values` reads.
  void release() const;

  /// This layer with memory behind every part. It releases the pages that it was repacked from.
  [[nodiscard]] Layer loaded() const;
};

/// Hands a model's tensors to the adapter that reads one layer. `take` and `refuse` throw a Fault.
class Parts {
 public:
  /// The arguments must outlive it. `method` is the config's `quant_method`.
  Parts(const Safetensors& contents, std::string_view method, const Schemes& schemes)
      : contents_(contents), method_(method), schemes_(schemes) {}

  [[nodiscard]] std::string_view method() const { return method_; }
  /// What the config says of the parameter `layer`, if it is stored in `format`.
  [[nodiscard]] const Scheme& scheme_of(const std::string& layer, Format format) const;
  [[nodiscard]] const QweightConfig& qweight_config() const { return schemes_.qweight_config(); }
  [[nodiscard]] bool has_metadata(std::string_view key) const { return contents_.metadata.contains(key); }
  [[nodiscard]] const Tensors& tensors() const { return contents_.tensors; }
  [[nodiscard]] const Tensor* find(const std::string& name) const;
  [[nodiscard]] const std::vector<std::string>& taken() const { return taken_; }

  const Tensor& take(const std::string& name);
  /// Viewed with the type and shape of `wanted`, if it has them. Axes of length 1 do not count, and a type of
  /// one byte may be stored as uint8.
  Tensor take(const std::string& name, const Tensor& wanted);

  [[noreturn]] static void refuse(const std::string& name, const std::string& cause);

 private:
  const Safetensors& contents_;
  std::string_view method_;
  const Schemes& schemes_;
  std::vector<std::string> taken_;
};

/// What a quantization config is made from.
struct Contents {
  std::span<const Layer> layers;           ///< At least one. Their parts need no memory.
  std::vector<std::string> dense_modules;  ///< Those that a reader might expect to be quantized, but are not.
  const models::Architecture& architecture;
};

struct Dialect {
  std::string_view name;
  std::string_view method;  ///< Its `quant_method`.
  bool global_scale_divides = false;
  BlockSize fp8_block_size;         ///< The default.
  bool stacks_experts = false;      ///< Whether its readers want experts in one tensor.
  bool holds_embeddings = false;    ///< Whether it can store one as it does a linear layer.
  bool has_float16_scales = false;  ///< Whether its readers compute with those, whatever the model's type.
  /// The version of it that a model needs if any layer has zero points. Null if this one will do.
  const Dialect* for_zero_points = nullptr;

  /// A scheme of its library that the config or the header names, and that nybble cannot run. Empty if there
  /// is none. May be null.
  std::string (*unsupported)(const ModelFiles& files);
  /// The layer whose codes are the tensor `name`, if this dialect stores codes so. It is shown every tensor,
  /// and refuses those that belong to its library's other schemes.
  std::optional<Layer> (*read)(Parts& parts, const std::string& name, const Tensor& codes);

  // The rest is null in a dialect that nybble does not write.

  /// Why its readers could not load such a weight. Empty if they could.
  std::string (*objection)(const QuantizedTensor& weight);
  /// The layer's tensors. Parts without memory give tensors of the same types and shapes.
  Tensors (*store)(const Layer& layer);
  nlohmann::json (*configure)(const Contents& contents);

  [[nodiscard]] const Dialect& version_for(bool has_zero_points) const {
    return has_zero_points && for_zero_points != nullptr ? *for_zero_points : *this;
  }
};

extern const Dialect kAutoRound;
extern const Dialect kAwq;
extern const Dialect kBitsandbytes;
extern const Dialect kComfyUi;
extern const Dialect kCompressedTensors;
extern const Dialect kDeepSeek;
extern const Dialect kFbgemm;
extern const Dialect kGptOss;
extern const Dialect kGptq;
extern const Dialect kMiniMax;
extern const Dialect kModelOpt;
extern const Dialect kQuark;

/// Those that nybble writes.
inline constexpr std::array kDialects = {&kBitsandbytes,      &kGptOss, &kDeepSeek, &kModelOpt,
                                         &kCompressedTensors, &kGptq,   &kAwq};

/// All of them. The first that reads a layer has it.
inline constexpr std::array kReaders = {&kComfyUi,      &kAutoRound, &kAwq,      &kGptq,
                                        &kBitsandbytes, &kGptOss,    &kFbgemm,   &kMiniMax,
                                        &kDeepSeek,     &kQuark,     &kModelOpt, &kCompressedTensors};

const Dialect& parse_dialect(std::string_view name);

/// The dialect that most engines read this format in.
const Dialect& usual_dialect(Format format, std::string_view model_type);

/// How a config of ModelOpt's quantizes the KV cache, such as "FP8". Null if it does not, or is another's.
nlohmann::json modelopt_cache_algorithm(const nlohmann::json& quantization);

/// What ModelOpt repeats of its quantization config in a file of its own.
nlohmann::json modelopt_side_config(const nlohmann::json& quantization);

/// Whether checkpoints store a calibrated scale for activations beside weights of this format.
bool takes_input_scale(Format format);

/// The name of the tensor that holds a layer's `input_scale`.
std::string input_scale_name(const Layer& layer);
std::string input_zero_point_name(const Layer& layer);

}  // namespace nybble::checkpoint
