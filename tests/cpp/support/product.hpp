#pragma once

#include "checks/product.hpp"
#include "support/device_test.hpp"

namespace nybble::test {

struct Expected : checks::Expected {
  using checks::Expected::Expected;

  [[nodiscard]] testing::AssertionResult admits(const Tensor& y) const { return as_assertion(fault_in(y)); }
};

struct Layouts {
  Layout x = Layout::kContiguous;  ///< Of the bias and the offsets too.
  Layout out = Layout::kContiguous;
};

class ProductTest : public DeviceTest {
 protected:
  /// Packs the weight, and runs every kernel into poisoned memory.
  void verify(const Product& product, Splits splits = Splits::kOneInTurn, Layouts layouts = {}) {
    verify_with(packed(product.w), product, splits, layouts);
  }
  /// The same, with `w` in place of the product's weight.
  void verify_with(const PackedWeight& w, const Product& product, Splits splits = Splits::kOneInTurn,
                   Layouts layouts = {});
  void verify(const Product& product, Layouts layouts) { verify(product, Splits::kOneInTurn, layouts); }

  Product random_product(const Encoding& encoding, DType dtype, int64_t tokens, const Shape& w_shape) {
    return checks::random_product(random, encoding, dtype, tokens, w_shape);
  }

  [[nodiscard]] PackedWeight packed(const QuantizedTensor& q) const { return pack(upload(q), context); }
};

}  // namespace nybble::test
