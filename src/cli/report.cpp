#include "cli/report.hpp"

#include <algorithm>

#include "core/shape.hpp"

namespace nybble::cli {
namespace {

using checkpoint::ByName;
using checkpoint::Deviation;
using checkpoint::Report;

int64_t bytes_of(const Report::Dense& tensor) { return checked_numel(tensor.shape) * size_of(tensor.dtype); }

Json error_json(const std::optional<Deviation>& deviation) {
  return deviation ? Json(deviation->relative()) : Json();
}

struct Totals {
  int64_t count = 0;
  int64_t weights = 0;
  int64_t bytes = 0;
  std::optional<Deviation> deviation;
  std::string example;

  void add(const std::string& name, const Shape& shape, int64_t size,
           const std::optional<Deviation>& error = {}) {
    if (count++ == 0) example = name;
    weights += checked_numel(shape);
    bytes += size;
    if (error) deviation = deviation.value_or(Deviation{}) += *error;
  }
};

Json report_json(const Report& report) {
  Json json = {{"bytes", report.bytes}, {"layers", Json::array()}, {"unquantized", Json::array()}};
  Totals all;
  for (const Report::Quantized& layer : report.quantized) {
    all.add(layer.name, layer.shape, layer.bytes, layer.deviation);
    json["layers"].push_back(
        {{"name", layer.name},
         {"format", name_of(layer.format)},
         {"dialect", layer.dialect},
         {"shape", layer.shape},
         {"block_size", {layer.block_size.rows, layer.block_size.cols}},
         {"double_quant", layer.double_quant},
         {"symmetric", !layer.has_zero_points},
         {"act_order", layer.has_act_order},
         {"activations",
          layer.activations == Activations::kExact ? Json() : Json(name_of(layer.activations))},
         {"bytes", layer.bytes},
         {"relative_error", error_json(layer.deviation)}});
  }
  for (const Report::Dense& tensor : report.dense) {
    json["unquantized"].push_back({{"name", tensor.name},
                                   {"dtype", name_of(tensor.dtype)},
                                   {"shape", tensor.shape},
                                   {"bytes", bytes_of(tensor)},
                                   {"reason", tensor.reason}});
  }
  json["relative_error"] = error_json(all.deviation);
  return json;
}

/// Such as "1 x 128, zero points".
std::string blocks_text(const Report::Quantized& layer) {
  const auto [rows, cols] = layer.block_size;
  const auto length = [](int64_t value) { return value == BlockSize::kWhole ? "all" : text("{}", value); };
  const std::string size = cols != BlockSize::kWhole || rows > 1 ? text("{} x {}", length(rows), length(cols))
                           : rows == 1                           ? "row"
                                                                 : "tensor";
  return text("{}{}{}", size, layer.has_zero_points ? ", zero points" : "",
              layer.has_act_order ? ", act-order" : "");
}

/// A row for each format, then one for each reason to stay unquantized.
std::string summary(const Report& report) {
  ByName<Totals> formats;
  ByName<Totals> reasons;
  const Report::Quantized* worst = nullptr;
  double worst_error = -1;
  for (const Report::Quantized& layer : report.quantized) {
    formats[text("{} ({})", name_of(layer.format), layer.dialect)].add(layer.name, layer.shape, layer.bytes,
                                                                       layer.deviation);
    if (layer.deviation && layer.deviation->relative() > worst_error) {
      worst = &layer;
      worst_error = layer.deviation->relative();
    }
  }
  for (const Report::Dense& tensor : report.dense) {
    reasons[text("{}: {}", name_of(tensor.dtype), tensor.reason)].add(tensor.name, tensor.shape,
                                                                      bytes_of(tensor));
  }

  std::vector<std::vector<std::string>> rows = {{"stored as", "tensors", "size", "share", ""}};
  const auto add_row = [&](const std::string& kind, const Totals& totals, std::string remark) {
    const double share =
        static_cast<double>(totals.bytes) / static_cast<double>(greater<int64_t>(report.bytes, 1));
    rows.push_back({kind, text("{}", totals.count), size_text(totals.bytes), text("{:.1f}%", 100 * share),
                    std::move(remark)});
  };
  for (const auto& [format, totals] : formats) {
    add_row(
        format, totals,
        text("{:.2f} bits a weight{}",
             8 * static_cast<double>(totals.bytes) / static_cast<double>(totals.weights),
             totals.deviation ? ", relative RMS error " + percent_text(totals.deviation->relative()) : ""));
  }
  for (const auto& [reason, totals] : reasons)
    add_row(reason, totals, printable(totals.example) + (totals.count > 1 ? ", ..." : ""));
  std::string result = table("<>>><", rows);
  if (worst != nullptr)
    result += text("\nlargest error: {} in {}\n", percent_text(worst_error), printable(worst->name));
  return result;
}

}  // namespace

Outcome describe_written(const Report& report, const std::filesystem::path& folder, double seconds) {
  Outcome outcome{report_json(report), summary(report)};
  outcome.json.update({{"destination", to_text(folder)},
                       {"source_bytes", report.source_bytes},
                       {"copied_bytes", report.copied_bytes},
                       {"seconds", seconds},
                       {"notes", report.notes},
                       {"uncalibrated", report.uncalibrated},
                       {"engine_notes", report.engine_notes}});
  if (!report.uncalibrated.empty()) {
    outcome.text += text("note: calibration did not reach {} layers, such as {}\n",
                         report.uncalibrated.size(), printable(report.uncalibrated[0]));
  }
  for (const std::string& note : report.notes) outcome.text += text("note: {}\n", note);
  for (const auto& entry : report.engine_notes) outcome.text += text("note: {}\n", entry.second);
  outcome.text += text("wrote {}: {} from {}, in {:.1f} s\n", printable(to_text(folder)),
                       size_text(report.bytes + report.copied_bytes),
                       size_text(report.source_bytes + report.copied_bytes), seconds);
  return outcome;
}

Outcome describe_inspected(const Report& report) {
  Outcome outcome{.json = report_json(report), .is_healthy = report.faults.empty()};
  const bool has_errors =
      std::ranges::any_of(report.quantized, [](const auto& layer) { return layer.deviation.has_value(); });
  std::vector<std::vector<std::string>> rows = {
      {"layer", "format", "blocks", "shape", "size", has_errors ? "error" : ""}};
  for (const Report::Quantized& layer : report.quantized) {
    rows.push_back({printable(layer.name), std::string(name_of(layer.format)), blocks_text(layer),
                    text("{}", fmt::join(layer.shape, " x ")), size_text(layer.bytes),
                    layer.deviation ? percent_text(layer.deviation->relative()) : ""});
  }
  outcome.text = (rows.size() > 1 ? table("<<<>>>", rows) + '\n' : "") + summary(report) + '\n';
  outcome.json["faults"] = Json::array();
  for (const checkpoint::Fault& fault : report.faults) {
    outcome.json["faults"].push_back({{"name", fault.tensor}, {"cause", fault.cause}});
    outcome.text += text("fault: {} {}\n", printable(fault.tensor), fault.cause);
  }
  outcome.text += text("{} in all; faults: {}\n", size_text(report.bytes), report.faults.size());
  return outcome;
}

}  // namespace nybble::cli
