#include <algorithm>

#include "checkpoint/commands/commands.hpp"

namespace nybble::checkpoint {

void Report::add(const Layer& layer, const Dialect& dialect, std::optional<Deviation> deviation) {
  const QuantizedTensor& q = layer.weight;
  quantized.push_back({layer.name, dialect.name, q.format, q.shape, q.block_size, q.nested_scales.has_value(),
                       q.zero_points.has_value(), q.group_index.has_value(),
                       layer.has_certain_inputs() ? layer.input_type() : Activations::kExact, nbytes(q),
                       deviation});
}

void Report::add(Report part, const std::string& component) {
  if (component.empty()) {
    *this = std::move(part);
    return;
  }
  const auto append = [&](auto& from, auto& to, auto name) {
    for (auto& entry : from) entry.*name = text("{}/{}", component, entry.*name);
    std::ranges::move(from, std::back_inserter(to));
  };
  append(part.quantized, quantized, &Quantized::name);
  append(part.dense, dense, &Dense::name);
  append(part.faults, faults, &Fault::tensor);
  for (const std::string& note : part.notes) notes.push_back(text("{}: {}", printable(component), note));
  source_bytes += part.source_bytes;
  bytes += part.bytes;
}

}  // namespace nybble::checkpoint
