#include "blocks.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "ops/norm.hpp"

namespace nybble::python {
namespace {

Layer to_layer(nb::handle weight, nb::handle bias) {
  return {nb::cast<const PackedWeight&>(weight), to_optional_tensor("bias", bias)};
}

/// `out` is the caller's to make: it knows the result's shape already, for tracing.
void fused_linear(nb::handle x, nb::handle weights, nb::handle biases, std::optional<std::string_view> gate,
                  nb::handle residual, nb::handle norm, float epsilon, nb::handle activations,
                  nb::handle out) {
  std::vector<Layer> layers;
  for (size_t i = 0; i < nb::len(weights); ++i) layers.push_back(to_layer(weights[i], biases[i]));
  LinearOptions options{.out = to_tensor("out", out),
                        .residual = to_optional_tensor("residual", residual),
                        .activations = to_activations(activations)};
  if (!norm.is_none()) options.norm = {to_tensor("norm", norm), epsilon};
  if (gate) options.gate = parse_gate(*gate);
  const Tensor values = to_tensor("x", x);
  run_on(layers.at(0).weight.device(),
         [&](const Context& context) { linear(values, layers, options, context); });
}

void run_experts(nb::handle x, nb::handle weights, nb::handle biases, std::string_view gate,
                 nb::handle chosen, nb::handle shares, nb::handle activations, nb::handle out) {
  const Layer up = to_layer(weights[0], biases[0]);
  const Layer down = to_layer(weights[1], biases[1]);
  const Tensor values = to_tensor("x", x);
  const Tensor indexes = to_tensor("chosen", chosen);
  const Tensor factors = to_tensor("weights", shares);
  const ExpertBlockOptions options{
      .gate = parse_gate(gate), .out = to_tensor("out", out), .activations = to_activations(activations)};
  run_on(up.weight.device(),
         [&](const Context& context) { expert_block(values, up, down, indexes, factors, options, context); });
}

nb::tuple add_and_norm(nb::handle x, nb::handle residual, nb::handle weight, float epsilon) {
  const Tensor values = to_tensor("x", x);
  const Tensor added = to_tensor("residual", residual);
  const RmsNorm norm{to_tensor("norm", weight), epsilon};
  const NormalizedSum result = run_on(values.device(), [&](const Context& context) {
    return add_and_normalize(values, added, norm, context);
  });
  return nb::make_tuple(from_tensor(result.normalized), from_tensor(result.sum));
}

}  // namespace

Activations to_activations(nb::handle name) {
  return name.is_none() ? Activations::kExact : parse_activations(nb::cast<std::string_view>(name));
}

void define_blocks(nb::module_& module) {
  define<9>(module, "fused_linear", fused_linear);
  define<4>(module, "add_and_normalize", add_and_norm);
  define<8>(module, "expert_block", run_experts);
}

}  // namespace nybble::python
