#include "checkpoint/dialects/qweight.hpp"

#include <algorithm>
#include <bit>

namespace nybble::checkpoint {
namespace {

using Layout = QweightConfig::Layout;

/// Refuses a part that no layer would take.
void check_has_codes(const Parts& parts, const std::string& name) {
  const bool is_declared = parts.qweight_config().layout != Layout::kUnstated;
  if (is_declared && name.ends_with("act.scales")) {
    Parts::refuse(name, "is AWQ's scaling of an activation function, which nybble cannot run");
  }
  for (const char* part : {".qzeros", ".g_idx", ".scales"}) {
    const auto module = without_suffix(name, part);
    if (module && is_declared && parts.find(*module + ".qweight") == nullptr)
      Parts::refuse(name, text("has no codes to go with: {:?} is absent", *module + ".qweight"));
  }
}

const Tensor& take_words(Parts& parts, const std::string& name) {
  const Tensor& words = parts.take(name);
  if (words.dtype() != DType::kInt32 || words.shape().size() != 2 || words.numel() == 0) {
    Parts::refuse(name,
                  text("is {} of shape {}, not a matrix of int32", name_of(words.dtype()), words.shape()));
  }
  return words;
}

/// The fields of the zero points, as [G, N].
Tensor zero_fields(const Tensor& qzeros, Layout layout, Format format, int64_t rows) {
  if (layout == Layout::kAwq)
    return transposed_copy(fields_of(words_from_awq(qzeros), format, qzeros.shape()[0]));
  return fields_of(layout == Layout::kGptqV1 ? plus_in_each_field(qzeros, format, 1) : qzeros, format, rows);
}

/// Reads one module's tensors.
class QweightReader {
 public:
  QweightReader(Parts& parts, const std::string& module)
      : parts_(parts),
        config_(parts.qweight_config()),
        module_(module),
        qweight_(take_words(parts, module + ".qweight")),
        qzeros_(take_words(parts, module + ".qzeros")),
        scales_(take_scales(parts, module + ".scales")) {}

  Layer read() {
    Layer layer{.name = module_ + ".weight", .weight = outline_of_layer(), .dtype = scales_.dtype()};
    QuantizedTensor& q = layer.weight;
    layer.stored_scales = scales_;
    qzeros_ = parts_.take(module_ + ".qzeros",
                          {nullptr, DType::kInt32, {groups(), words_for(rows(), code_bits(q.format))}});
    read_order(layer);
    compare_with_config(layer);
    if (has_zero_points(layer)) q.zero_points = Tensor(nullptr, q.codes.dtype(), q.scales.shape());
    layer.repack = [q, layout = config_.layout, qweight = qweight_, qzeros = qzeros_, scales = scales_] {
      QuantizedTensor whole = q;
      const Tensor words = layout == Layout::kAwq ? words_from_awq(qweight) : transposed_copy(qweight);
      whole.codes = codes_from_words(words, q.format, q.shape[1]);
      whole.scales = transposed_copy(scales);
      if (q.zero_points) {
        const Tensor fields = zero_fields(qzeros, layout, q.format, q.shape[0]);
        whole.zero_points = zero_points_from_fields(transposed_copy(fields), q.format);
      }
      return whole;
    };
    return layer;
  }

 private:
  Parts& parts_;
  const QweightConfig& config_;
  const std::string& module_;
  Tensor qweight_;
  Tensor qzeros_;
  Tensor scales_;
  std::optional<Tensor> g_idx_;

  [[nodiscard]] bool is_awq() const { return config_.layout == Layout::kAwq; }
  [[nodiscard]] int64_t rows() const { return qweight_.shape()[1] * (is_awq() ? 8 : 1); }
  [[nodiscard]] int64_t groups() const { return qzeros_.shape()[0]; }

  QuantizedTensor outline_of_layer() {
    if (scales_.shape() != Shape{groups(), rows()}) {
      Parts::refuse(
          module_ + ".scales",
          text("has shape {}, but in {}'s layout a qweight of {} and qzeros of {} need {}", scales_.shape(),
               is_awq() ? "AWQ" : "GPTQ", qweight_.shape(), qzeros_.shape(), Shape{groups(), rows()}));
    }
    const std::string order_name = module_ + ".g_idx";
    const Tensor* order = parts_.find(order_name);
    const auto fits_zeros = [&](int64_t bits) { return words_for(rows(), bits) == qzeros_.shape()[1]; };
    const auto fits_order = [&](int64_t bits) {
      return words_for(order->numel(), bits) == qweight_.shape()[0];
    };
    // Zero points of a few rows take one word at any width.
    const bool order_decides = order != nullptr && fits_zeros(4) == fits_zeros(3);
    const auto fits = [&](int64_t bits) { return fits_zeros(bits) && (!order_decides || fits_order(bits)); };
    const Format format = is_awq() ? Format::kInt4 : integer_format(module_ + ".qzeros", fits, config_.bits);

    int64_t cols = qweight_.shape()[0] * (is_awq() ? 1 : 32 / code_bits(format));
    if (order != nullptr) {
      if (!is_awq() && fits_order(code_bits(format))) cols = order->numel();
      g_idx_ = parts_.take(order_name, {nullptr, DType::kInt32, {cols}});
    }
    const int64_t size = group_size(cols);
    check_group_size(module_ + ".scales", size);
    return outline("load", format, {rows(), cols}, scales_.dtype(), {.block_size = {1, size}});
  }

  /// A row's last group may be short, so the number of groups does not always show their size.
  [[nodiscard]] int64_t group_size(int64_t cols) const {
    const auto fits = [&](int64_t size) { return size > 0 && ceil_div(cols, size) == groups(); };
    const std::set<int64_t>& named = config_.group_sizes;
    // The sizes that fit are neighbours, from the even share up.
    const auto first = named.lower_bound(ceil_div(cols, groups()));
    const bool one_fits = first != named.end() && fits(*first);
    if (groups() == 1) {
      const bool is_group =
          one_fits && *first % Int4::kGroupMultiple == 0 && !named.contains(BlockSize::kWhole);
      return is_group ? *first : BlockSize::kWhole;
    }
    const bool two_fit = one_fits && std::next(first) != named.end() && fits(*std::next(first));
    if (one_fits && !two_fit) return *first;
    if (const int64_t size = g_idx_ ? std::ranges::count(groups_of_columns(*g_idx_), 0) : 0; fits(size))
      return size;
    if (two_fit) {
      Parts::refuse(module_ + ".scales",
                    text("fits groups of both {} and {}, which the config names", *first, *std::next(first)));
    }
    if (cols % groups() != 0 || !std::has_single_bit(static_cast<uint64_t>(cols / groups()))) {
      Parts::refuse(
          module_ + ".scales",
          text("has {} groups for {} columns, which fits no group size in the config", groups(), cols));
    }
    return cols / groups();
  }

  /// Engines go by the config, where nybble goes by the tensors.
  void compare_with_config(Layer& layer) const {
    const auto compare = [&](const char* key, const std::set<int64_t>& named, int64_t value) {
      if (named.empty() || named.contains(value)) return;
      layer.hazards.push_back({layer.name, text("has {} {}, which the config gives no layer", key, value)});
    };
    compare("bits", config_.bits, code_bits(layer.weight.format));
    if (groups() > 1) compare("group_size", config_.group_sizes, layer.weight.block_size.cols);
  }

  void read_order(Layer& layer) const {
    const std::string name = module_ + ".g_idx";
    if (g_idx_) set_group_index(layer.weight, name, *g_idx_);
    if (!g_idx_ && groups() > 1 && config_.act_order == std::set{true} && !config_.has_static_groups) {
      Parts::refuse(name, "is absent, but the config has desc_act, so the order of the columns is lost");
    }
    if (layer.weight.group_index && !config_.act_order.contains(true) && !config_.act_order.empty()) {
      layer.hazards.push_back(
          {name, "reorders the columns, which engines ignore unless the config has desc_act"});
    }
  }

  /// Checks them against the config.
  bool has_zero_points(Layer& layer) const {
    const std::string name = module_ + ".qzeros";
    const Format format = layer.weight.format;
    const int middle = middle_field(format);
    if (config_.layout == Layout::kGptqV1 && !config_.borrows &&
        !all_within(fields_of(qzeros_, format, rows()), 0, 2 * middle - 2)) {
      Parts::refuse(
          name,
          "has a zero point whose bits are all ones. In GPTQ v1 that is ambiguous: writers differ, and "
          "only GPTQModel 0.9 or later, named in meta.quantizer, keeps the neighbouring ones intact");
    }
    const Tensor fields = zero_fields(qzeros_, config_.layout, format, rows());
    if (all_within(fields, middle)) return config_.symmetric == std::set{false};
    if (!config_.symmetric.contains(true) && (is_awq() || !config_.symmetric.empty())) return true;

    const bool is_v1 = config_.layout == Layout::kGptqV1;
    if (!is_awq() && all_within(fields, is_v1 ? middle + 1 : middle - 1)) {
      Parts::refuse(name,
                    text("holds symmetric zero points as GPTQ {} stores them, but the config names the "
                         "convention of {}; if the file is sound, set checkpoint_format and format to {}",
                         is_v1 ? "v2" : "v1", is_v1 ? "v1" : "v2", is_v1 ? "gptq_v2" : "gptq"));
    }
    if (config_.symmetric != std::set{true}) return true;
    if (is_awq()) Parts::refuse(name, "holds zero points, but the config has zero_point false, or sym");
    // GPTQModel writes these for layers that calibration hardly reached, and decodes with them.
    layer.hazards.push_back({name, "holds zero points that engines ignore, because the config has sym"});
    return true;
  }
};

/// [G, N], from a part that is shaped as nybble's scales.
Tensor by_group(const QuantizedTensor& q, const Tensor& part) {
  const Shape shape = {group_count(q), q.shape[0]};
  if (part.data() == nullptr) return {nullptr, part.dtype(), shape};
  if (part.numel() == 1) return elements_of(part, 0, shape, {0, 0}).to({});
  return transposed_copy(elements_of(part, 0, {shape[1], shape[0]}));
}

}  // namespace

std::optional<Layer> read_qweight(Parts& parts, const std::string& name, const Tensor& /*codes*/) {
  check_has_codes(parts, name);
  const auto module = without_suffix(name, ".qweight");
  if (!module) return {};
  if (parts.qweight_config().layout == Layout::kUnstated) {
    Parts::refuse(name,
                  "holds GPTQ or AWQ integers, but no config says which, or how zero points are stored; give "
                  "the model's folder, with its config.json or quantize_config.json");
  }
  // An embedding is grouped along its vocabulary, so it would come out transposed.
  for (const char* embedding : {"embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte"}) {
    if (models::parent_and_leaf(*module).second == embedding)
      Parts::refuse(name, "is a quantized embedding, which nybble does not read");
  }
  return QweightReader(parts, *module).read();
}

std::string unsupported_qweight(const ModelFiles& files) {
  return QweightConfig(files.quantization).unsupported;
}

std::string qweight_objection(const QuantizedTensor& weight) {
  if (!has_integer_codes(weight.format)) return lacks_format(weight);
  if (weight.shape.size() != 2) return "it has no layout for a stack of experts";
  const int64_t per_word = 32 / code_bits(weight.format);
  if (weight.shape[0] % per_word != 0 || weight.shape[1] % per_word != 0)
    return text("its rows and columns must be multiples of {}", per_word);
  return {};
}

Tensor scales_by_group(const QuantizedTensor& q) { return by_group(q, q.scales); }

Tensor zero_fields_by_group(const QuantizedTensor& q) {
  if (q.zero_points) return by_group(q, fields_from_zero_points(*q.zero_points, q.format));
  const uint8_t middle = middle_field(q.format);
  // A copy, even of one element, since `middle` ends here.
  return plus(by_group(q, {q.codes.data() == nullptr ? nullptr : &middle, DType::kUInt8, {1}}), 0);
}

}  // namespace nybble::checkpoint
