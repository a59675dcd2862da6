#include "checks/selftest.hpp"

#include <algorithm>

#include "checks/product.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checks {
namespace {

class Selftest {
 public:
  Selftest(const DeviceInfo& device, const Context& context) : device_(device), context_(context) {}

  std::vector<Verdict> run() && {
    for (const Encoding& encoding : all_encodings()) {
      check_conversions(encoding, DType::kBFloat16, {12, 384});
      check_conversions(encoding, random_.pick(kFloatingTypes), {2, 7, 75});
    }
    for (const DType wide : kFloatingTypes) {
      check_gemm(wide, wide);
      for (const DType narrow : kFloat8Types) {
        check_gemm(wide, narrow);
        check_gemm(narrow, wide);
      }
    }
    for (const Encoding& encoding : weight_encodings()) {
      check_packing(random_weight(random_, encoding, {2, 70, 256}));
      check_product(random_product(random_, encoding, DType::kBFloat16, random_.integer(1, 16), {136, 768}));
    }
    for (const Encoding& encoding : plain_encodings()) {
      for (const DType dtype : kFloatingTypes) {
        check_product(random_product(random_, encoding, dtype, random_.integer(17, 300), {72, 328}));
      }
      // Long enough for K to be split, and for a pipeline to wrap around.
      check_product(random_product(random_, encoding, DType::kFloat16, random_.integer(1, 40), {40, 4096}));
      Product experts = random_product(random_, encoding, DType::kBFloat16, 48, {4, 72, 256});
      experts.offsets = integers_of({3, 3, 45, 46}, DType::kInt32);
      check_product(experts);
    }
    return std::move(verdicts_);
  }

 private:
  void check(const std::string& subject, const std::string& details, const std::function<Fault()>& attempt) {
    auto verdict = std::ranges::find(verdicts_, subject, &Verdict::subject);
    if (verdict == verdicts_.end()) verdict = verdicts_.insert(verdict, {subject});
    if (verdict->fault) return;
    ++verdict->cases;
    try {
      verdict->fault = attempt();
    } catch (const Error& error) {
      verdict->fault = error.what();
    }
    if (verdict->fault) verdict->fault = text("{}: {}", details, *verdict->fault);
  }

  [[nodiscard]] Tensor upload(const Tensor& tensor) const { return tensor.to(device_.device, context_); }

  [[nodiscard]] std::optional<Tensor> upload(const std::optional<Tensor>& tensor) const {
    return tensor ? std::optional(upload(*tensor)) : std::nullopt;
  }

  [[nodiscard]] QuantizedTensor upload(QuantizedTensor q) const {
    for_each_part(q, [&](std::string_view, Tensor& part) { part = upload(part); });
    return q;
  }

  void check_conversions(const Encoding& encoding, DType dtype, const Shape& shape) {
    const Tensor x = awkward_tensor(random_, dtype, shape);
    const Tensor up = random_tensor(random_, dtype, shape);
    const QuantizeOptions options = encoding.options(random_, shape);
    const auto uploaded_options = [&] {
      QuantizeOptions result = options;
      result.global_scale = upload(options.global_scale);
      return result;
    };
    const Format format = encoding.format;
    const QuantizedTensor q = reference_quantize(x, format, options);
    const std::string details = text("{}, rule {}", describe(x), name_of(encoding.rule));
    check("quantize", details,
          [&] { return difference(quantize(upload(x), format, uploaded_options(), context_), q); });
    check("silu_mul_quantize", details, [&] {
      return difference(silu_mul_quantize(upload(x), upload(up), format, uploaded_options(), context_),
                        reference_quantize(x, format, options, &up));
    });
    check("dequantize", describe(q),
          [&] { return difference(dequantize(upload(q), dtype, context_), reference_dequantize(q, dtype)); });
  }

  void check_packing(const QuantizedTensor& q) {
    check("pack", describe(q), [&] {
      const PackedWeight w = pack(upload(q), context_);
      if (Fault fault = difference(unpack(w, context_), q, Match::kBytes)) return fault;
      return difference(dequantize(w, DType::kFloat32, context_), reference_dequantize(q, DType::kFloat32));
    });
  }

  /// A column-major copy of a row-major matrix, on the device.
  [[nodiscard]] Tensor upload_by_columns(const Tensor& matrix) const {
    return transposed(upload(transposed(matrix)));
  }

  void check_gemm(DType a_dtype, DType b_dtype) {
    for (const int64_t rows : {8, 136}) {
      const PlainProduct product = random_plain_product(random_, a_dtype, b_dtype, rows, 136, 1040);
      const int64_t layout = random_.integer(0, 3);
      check("gemm", describe(product), [&] {
        const Tensor a = layout % 2 == 0 ? upload(product.a) : upload_by_columns(product.a);
        const Tensor b = layout / 2 == 0 ? upload(product.b) : upload_by_columns(product.b);
        const GemmOptions options{.scale_a = upload(product.scale_a),
                                  .scale_b = upload(product.scale_b),
                                  .out = upload(filled(kNan, product.out_dtype, {rows, 136}))};
        return Expected(product).fault_in(gemm(a, b, options, context_));
      });
    }
  }

  void check_product(const Product& product) {
    const Expected expected(product);
    for (const KernelInfo& kernel : device_.kernels) {
      check("kernel " + kernel.name, describe(product), [&] {
        Context forced = context_;
        forced.overrides.kernel = kernel.name;
        const Tensor x = upload(product.x);
        const PackedWeight w = pack(upload(product.w), context_);
        const LinearOptions options{.out = upload(filled(kNan, product.out_dtype, product.out_shape()))};
        return expected.fault_in(product.offsets ? grouped_linear(x, w, upload(*product.offsets),
                                                                  upload(product.bias), options, forced)
                                                 : linear(x, w, upload(product.bias), options, forced));
      });
    }
  }

  const DeviceInfo& device_;
  const Context& context_;
  Random random_{1};
  std::vector<Verdict> verdicts_;
};

}  // namespace

std::vector<Verdict> selftest(const DeviceInfo& device, const Context& context) {
  return Selftest(device, context).run();
}

}  // namespace nybble::checks
