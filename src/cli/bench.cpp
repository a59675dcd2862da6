#include "cli/bench.hpp"

#include <algorithm>

#include "checkpoint/commands/chunks.hpp"
#include "checkpoint/model.hpp"
#include "checks/turing.hpp"
#include "cli/checking.hpp"
#include "cli/timing.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::cli {
namespace {

using checkpoint::Deviation;

/// Of a large model, the first layers stand for the rest.
constexpr int64_t kMostWeights = 1'000'000'000;

/// Matrices [out, in] on the CPU.
struct Subject {
  std::string title;
  checkpoint::Watch watch;
  std::vector<Tensor> dense;
  std::map<Format, std::vector<QuantizedTensor>> quantized;
};

Subject read_subject(const std::filesystem::path& path) {
  const checkpoint::Model model = checkpoint::read_model(path);
  Subject subject{.watch = model.files.watch};
  int64_t layers = 0;
  int64_t weights = 0;
  const auto each_matrix = [&](const Shape& shape, const std::function<void(checkpoint::RowRange)>& add) {
    for (int64_t matrix = 0; matrix < checkpoint::matrix_count(shape) && weights < kMostWeights;
         ++matrix, ++layers) {
      add({matrix, 0, checkpoint::row_count(shape)});
      weights += checkpoint::row_count(shape) * shape.back();
    }
  };
  for (const auto& entry : model.layers) {
    if (weights >= kMostWeights) break;
    const QuantizedTensor q = entry.second.loaded().weight;
    each_matrix(q.shape, [&](auto rows) {
      subject.quantized[q.format].push_back(q.shape.size() == 2 ? q : checkpoint::rows_of(q, rows));
    });
  }
  for (const auto& [name, tensor] : model.dense) {
    if (!model.layers.empty() || !is_floating(tensor.dtype()) || tensor.numel() == 0 ||
        !reason_to_keep(name, tensor.shape(), model.architecture).empty()) {
      continue;
    }
    const Tensor values = model.oriented(name);
    const std::vector<float> largest =
        weights < kMostWeights ? checkpoint::largest_magnitudes(values, {}) : std::vector<float>();
    if (!std::ranges::all_of(largest, [](float x) { return is_finite(x); }))
      model.raise({name, "holds NaN or infinity"});
    each_matrix(values.shape(),
                [&](auto rows) { subject.dense.push_back(checkpoint::rows_of(values, rows)); });
  }
  if (layers == 0) fail_in(path, "it has no linear layer to multiply");
  subject.title =
      text("{}{} layers of {}, {:.4g} million weights", weights < kMostWeights ? "" : "the first ", layers,
           printable(to_text(path)), static_cast<double>(weights) / 1e6);
  return subject;
}

/// One format's results.
class Trial {
 public:
  Trial(const Benchmark& benchmark, const Context& context)
      : batches_(benchmark.batches),
        rounding_(benchmark.activations),
        dtype_(checks::usual_type(benchmark.device)),
        device_(benchmark.device.device),
        context_(context) {}

  void add_dense(const Tensor& weight, Format format) {
    const Tensor values = weight.to(device_, context_);
    // The first call loads the kernel and touches the memory.
    const QuantizedTensor q = quantize(values, format, {}, context_);
    quantize_seconds_ +=
        seconds_of([&] { quantize(values, format, {.out = q}, context_); }, device_, context_);
    const QuantizedTensor on_host = moved(q, {}, context_);
    deviation_ += checkpoint::deviation_in_chunks(weight, on_host, context_);
    add(on_host);
  }

  /// Of a weight on the CPU.
  void add(const QuantizedTensor& q) {
    packed_.push_back(pack(moved(q, device_, context_), context_));
    layers_.push_back(q);
    weights_ += checked_numel(q.shape);
    bytes_ += checkpoint::nbytes(q);
    for (const int64_t batch : batches_) check_product(q, packed_.back(), batch);
  }

  Json finish() {
    const int64_t copies = copies_to_outgrow_caches(bytes_, std::ssize(layers_));
    for (int64_t copy = 1; copy < copies; ++copy) {
      for (const QuantizedTensor& q : layers_) packed_.push_back(pack(moved(q, device_, context_), context_));
    }
    const auto weights = static_cast<double>(weights_);
    const bool was_dense = quantize_seconds_ > 0;
    Json result = {{"format", name_of(layers_.front().format)},
                   {"activations", rounding_ == Activations::kExact ? Json() : Json(name_of(rounding_))},
                   {"weights", weights_},
                   {"bytes", bytes_},
                   {"relative_error", was_dense ? Json(deviation_.relative()) : Json()},
                   {"quantized_weights_per_second", was_dense ? Json(weights / quantize_seconds_) : Json()}};
    for (const int64_t batch : batches_) {
      const double seconds = seconds_per_pass(batch) / static_cast<double>(copies);
      result["linear"].push_back({{"batch", batch},
                                  {"seconds", seconds},
                                  {"bytes_per_second", static_cast<double>(bytes_) / seconds}});
    }
    return result;
  }

 private:
  std::vector<int64_t> batches_;
  Activations rounding_;
  DType dtype_;  // Of the activations.
  Device device_;
  const Context& context_;
  std::vector<QuantizedTensor> layers_;
  std::vector<PackedWeight> packed_;
  std::map<Shape, Tensor> activations_;  // On the CPU.
  int64_t weights_ = 0;
  int64_t bytes_ = 0;
  Deviation deviation_;
  double quantize_seconds_ = 0;

  const Tensor& activations(int64_t batch, int64_t cols) {
    Tensor& x = activations_[{batch, cols}];
    if (x.numel() == 0) x = gaussian({batch, cols}, dtype_);
    return x;
  }

  /// Compares a sample of the outputs with sums in double over the decoded weight.
  void check_product(const QuantizedTensor& q, const PackedWeight& w, int64_t batch) {
    constexpr int64_t kSamples = 8;
    const int64_t rows = q.shape[0];
    const Tensor& x = activations(batch, q.shape[1]);
    const Tensor y = linear(x.to(device_, context_), w, {},
                            {.out_dtype = DType::kFloat32, .activations = rounding_}, context_)
                         .to({}, context_);
    const int64_t step = checkpoint::row_step(q);
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      const int64_t token = (batch - 1) * sample / (kSamples - 1);
      const int64_t row = (rows - 1) * sample / (kSamples - 1);
      const Tensor decoded =
          dequantize(checkpoint::rows_of(q, {0, row - row % step, row % step + 1}), DType::kFloat32);
      const Expected expected(x, token, decoded, row % step, q.format, rounding_);
      const float found = y.data<float>()[token * rows + row];
      if (!expected.allows(found)) {
        fail<Error>("{} of shape {} at batch {}: output [{}, {}] is {}, not {}", name_of(q.format), q.shape,
                    batch, token, row, found, expected.value);
      }
    }
  }

  /// The median over passes through every packed weight.
  [[nodiscard]] double seconds_per_pass(int64_t batch) {
    std::map<Shape, std::pair<Tensor, LinearOptions>> operands;
    std::vector<const std::pair<Tensor, LinearOptions>*> of_layer;
    for (const PackedWeight& w : packed_) {
      if (!operands.contains(w.shape())) {
        operands[w.shape()] = {activations(batch, w.shape()[1]).to(device_, context_),
                               {.out = Tensor::empty(dtype_, {batch, w.shape()[0]}, device_, context_),
                                .activations = rounding_}};
      }
      of_layer.push_back(&operands[w.shape()]);
    }
    const auto pass = [&] {
      for (size_t i = 0; i < packed_.size(); ++i)
        linear(of_layer[i]->first, packed_[i], {}, of_layer[i]->second, context_);
    };
    return median_seconds(pass, device_, context_);
  }
};

std::vector<std::string> row_of(const Json& result) {
  const auto number = [](const Json& value) { return value.get<double>(); };
  const bool was_dense = !result["relative_error"].is_null();
  std::vector<std::string> row = {
      result["format"], size_text(result["bytes"]),
      text("{:.2f}", 8 * number(result["bytes"]) / number(result["weights"])),
      was_dense ? percent_text(number(result["relative_error"])) : "-",
      was_dense ? text("{:.2f} G/s", number(result["quantized_weights_per_second"]) / 1e9) : "-"};
  for (const Json& timing : result["linear"]) {
    row.push_back(duration_text(timing["seconds"]));
    row.push_back(text("{:.1f}", number(timing["bytes_per_second"]) / 1e9));
  }
  return row;
}

}  // namespace

Outcome bench(const Benchmark& benchmark, const Context& context) {
  const Subject subject = benchmark.model.empty() ? Subject{.title = "one Gaussian layer of 14336 x 4096",
                                                            .dense = {gaussian({14336, 4096})}}
                                                  : read_subject(benchmark.model);
  Json results = Json::array();
  subject.watch.check_after([&] {
    for (const auto& [format, layers] : subject.quantized) {
      Trial trial(benchmark, context);
      for (const QuantizedTensor& q : layers) trial.add(q);
      results.push_back(trial.finish());
    }
    for (const Format format : subject.dense.empty() ? std::vector<Format>() : benchmark.formats) {
      Trial trial(benchmark, context);
      for (const Tensor& weight : subject.dense) trial.add_dense(weight, format);
      results.push_back(trial.finish());
    }
  });

  std::vector<std::vector<std::string>> rows = {{"format", "size", "bits", "error", "quantize"}};
  for (const int64_t batch : benchmark.batches)
    rows[0].insert(rows[0].end(), {text("batch {}", batch), "GB/s"});
  for (const Json& result : results) rows.push_back(row_of(result));
  return outcome_on(benchmark.device, subject.title, results,
                    table("<" + std::string(rows[0].size() - 1, '>'), rows) +
                        text("\nerror: relative RMS of the weights. quantize: billions of weights a second.\n"
                             "batch: time to multiply that many {} rows by the weights, and the rate at "
                             "which they are read.\n",
                             name_of(checks::usual_type(benchmark.device))));
}

}  // namespace nybble::cli
