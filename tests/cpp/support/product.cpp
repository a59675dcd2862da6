#include "support/product.hpp"

#include "core/fail.hpp"

namespace nybble::test {

void ProductTest::verify_with(const PackedWeight& w, const Product& product, Splits splits, Layouts layouts) {
  const Expected exact(product);
  std::optional<Expected> rounded;
  const auto placed = [&](const std::optional<Tensor>& tensor) {
    return tensor ? std::optional(place(*tensor, layouts.x).view) : std::nullopt;
  };
  const std::optional<Tensor> bias = placed(product.bias);
  const std::optional<Tensor> offsets = placed(product.offsets);
  const Placed out = poisoned(product.out_dtype, product.out_shape(), layouts.out);
  const std::string details =
      text("{}; x {}, out {}", describe(product), describe(layouts.x), describe(layouts.out));
  const auto run = [&](const auto& x) {
    for_each_kernel(
        details, splits,
        [&](Context forced) {
          std::string chosen;
          forced.overrides.chosen = &chosen;
          const LinearOptions options{.out = out.view, .activations = product.activations};
          out.poison();
          if (offsets) {
            grouped_linear(x, w, *offsets, bias, options, forced);
          } else {
            linear(x, w, bias, options, forced);
          }
          if (rounding_of(chosen) == Activations::kExact) return exact.admits(out.read());
          if (!rounded) rounded.emplace(product, product.activations);
          return rounded->admits(out.read());
        },
        product.activations);
  };
  if (product.quantized_x) {
    run(upload(*product.quantized_x, layouts.x));
  } else {
    run(place(product.x, layouts.x).view);
  }
}

}  // namespace nybble::test
