#include "checks/selftest.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "checks/estimates.hpp"
#include "checks/product.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checks {
namespace {

/// The verdicts so far. One thread runs the cases while another watches the clock.
class Record {
 public:
  /// Runs one case, unless its subject has already failed. A case that a kernel declines does not count.
  void check(const std::string& subject, const std::string& details, const std::function<Fault()>& attempt) {
    std::unique_lock lock(mutex_);
    auto verdict = std::ranges::find(verdicts_, subject, &Verdict::subject);
    if (verdict == verdicts_.end()) verdict = verdicts_.insert(verdict, {subject});
    if (verdict->fault || is_over_) return;
    ++verdict->cases;
    latest_ = {latest_.number + 1, verdict - verdicts_.begin(), details};
    changed_.notify_one();
    lock.unlock();
    Fault fault;
    bool declined = false;
    try {
      fault = attempt();
    } catch (const detail::KernelDeclined&) {
      declined = true;
    } catch (const Error& error) {
      fault = error.what();
    }
    lock.lock();
    if (declined) --verdict->cases;
    if (fault) verdict->fault = text("{}: {}", details, *fault);
  }

  void finish(std::exception_ptr exception) {
    const std::scoped_lock lock(mutex_);
    exception_ = std::move(exception);
    is_over_ = true;
    changed_.notify_one();
  }

  /// Waits for finish(), or until no case has begun for `time_limit`.
  std::vector<Verdict> await(std::chrono::duration<double> time_limit) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_over_ || latest_.number > 0; });
    while (!is_over_) {
      const int64_t seen = latest_.number;
      if (changed_.wait_for(lock, time_limit, [&] { return is_over_ || latest_.number != seen; })) continue;
      Verdict& verdict = verdicts_[latest_.verdict];
      verdict.fault =
          text("{}: no answer within {} s, so no later check was run", latest_.details, time_limit.count());
      verdict.hung = is_over_ = true;
    }
    if (exception_) std::rethrow_exception(exception_);
    for (Verdict& verdict : verdicts_) {
      if (verdict.cases == 0) verdict.fault = "it declined every case, so it did not run";
    }
    return verdicts_;
  }

 private:
  struct Case {
    int64_t number = 0;
    int64_t verdict = 0;
    std::string details;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Verdict> verdicts_;
  Case latest_;
  bool is_over_ = false;
  std::exception_ptr exception_;
};

class Selftest {
 public:
  Selftest(const DeviceInfo& device, const Context& context, Record& record)
      : device_(device), context_(context), record_(record) {}

  void run() {
    check_default_kernels();
    for (const KernelInfo& kernel : device_.kernels) {
      if (kernel.is_opt_in) check_opt_in(kernel.name);
    }
  }

 private:
  void check_default_kernels() {
    for (const Encoding& encoding : all_encodings()) check_conversions(encoding, "", context_);
    for (const DType wide : kFloatingTypes) {
      check_gemm(wide, wide);
      for (const DType narrow : kFloat8Types) {
        check_gemm(wide, narrow);
        check_gemm(narrow, wide);
      }
    }
    for (const Encoding& encoding : weight_encodings()) {
      check_packing(random_weight(random_, encoding, {2, 70, 256}));
      // Turing's tensor cores take only the second type.
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16})
        check_product(random_product(random_, encoding, dtype, random_.integer(1, 16), {136, 768}));
    }
    for (const Encoding& encoding : plain_encodings()) {
      for (const DType dtype : kFloatingTypes) {
        check_product(random_product(random_, encoding, dtype, random_.integer(17, 300), {72, 328}));
      }
      // Long enough for K to be split, and for a pipeline to wrap around.
      check_product(random_product(random_, encoding, DType::kFloat16, random_.integer(1, 40), {40, 4096}));
      check_product(random_product(random_, encoding, DType::kFloat16, random_.integer(1, 4), {40, 2048}));
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
        Product experts = random_product(random_, encoding, dtype, 48, {4, 72, 256});
        experts.offsets = integers_of({3, 3, 45, 46}, DType::kInt32);
        check_product(experts);
      }
      for (const Activations activations : {Activations::kFp8, Activations::kInt8})
        check_rounded(encoding, activations);
    }
    for (const Encoding& encoding : plain_encodings()) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
        // A GPU has other kernels for a few tokens than for many.
        for (const int64_t tokens : {1, 40}) {
          const Tensor x = random_tensor(random_, dtype, {tokens, 256});
          check_whole_layers(encoding, x);
          check_expert_block(encoding, x);
        }
      }
    }
  }

  /// Blackwell's FP4 conversions, and its FP4 x FP4 kernel.
  void check_opt_in(const std::string& kernel) {
    const std::vector<Encoding> encodings = fp4_encodings();
    for (const Encoding& encoding : encodings) check_conversions(encoding, ", opt-in", forcing(kernel));
    const auto check_fp4 = [&](const Product& product) { check_product(product, Expected(product), kernel); };
    for (const Encoding& encoding : encodings) {
      check_fp4(random_fp4_product(random_, encoding, random_.integer(1, 16), {136, 768}));
      check_fp4(random_fp4_product(random_, encoding, random_.integer(17, 300), {71, 328}));
      check_fp4(with_odd_scales(random_, random_fp4_product(random_, encoding, 40, {40, 232})));
    }
    for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
      check_fp4(random_fp4_product(random_, {format}, 130, {40, 4096}));
      // Enough tiles for each multiprocessor to take several.
      check_fp4(random_fp4_product(random_, {format}, 2048, {4096, 320}));
    }
  }

  [[nodiscard]] Context forcing(const std::string& kernel) const {
    Context forced = context_;
    forced.overrides.kernel = kernel;
    return forced;
  }

  [[nodiscard]] Tensor upload(const Tensor& tensor) const { return tensor.to(device_.device, context_); }

  [[nodiscard]] std::optional<Tensor> upload(const std::optional<Tensor>& tensor) const {
    return tensor ? std::optional(upload(*tensor)) : std::nullopt;
  }

  [[nodiscard]] QuantizedTensor upload(QuantizedTensor q) const {
    for_each_part(q, [&](std::string_view, Tensor& part) { part = upload(part); });
    return q;
  }

  [[nodiscard]] Layer packed(const HostLayer& layer) const {
    return {pack(upload(layer.weight), context_), upload(layer.bias)};
  }

  /// `suffix` ends each subject's name.
  void check_conversions(const Encoding& encoding, const std::string& suffix, const Context& context) {
    check_conversions(encoding, DType::kBFloat16, {12, 384}, suffix, context);
    check_conversions(encoding, random_.pick(kFloatingTypes), {2, 7, 75}, suffix, context);
  }

  void check_conversions(const Encoding& encoding, DType dtype, const Shape& shape, const std::string& suffix,
                         const Context& context) {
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
    record_.check("quantize" + suffix, details,
                  [&] { return difference(quantize(upload(x), format, uploaded_options(), context), q); });
    record_.check("silu_mul_quantize" + suffix, details, [&] {
      return difference(silu_mul_quantize(upload(x), upload(up), format, uploaded_options(), context),
                        reference_quantize(x, format, options, &up));
    });
    record_.check("dequantize" + suffix, describe(q), [&] {
      return difference(dequantize(upload(q), dtype, context), reference_dequantize(q, dtype));
    });
  }

  void check_packing(const QuantizedTensor& q) {
    record_.check("pack", describe(q), [&] {
      const PackedWeight w = pack(upload(q), context_);
      if (Fault fault = difference(unpack(w, context_), q, Match::kBytes)) return fault;
      return difference(dequantize(w, DType::kFloat32, context_), reference_dequantize(q, DType::kFloat32));
    });
  }

  /// A column-major copy of a row-major matrix, on the device.
  [[nodiscard]] Tensor upload_by_columns(const Tensor& matrix) const {
    return transposed(upload(transposed(matrix)));
  }

  /// Each layout has kernels of its own. They read bytes in place only if the lengths are multiples of 16.
  void check_gemm(DType a_dtype, DType b_dtype) {
    constexpr int64_t kCols = 144;
    for (const int64_t rows : {int64_t{8}, kCols}) {
      const PlainProduct product = random_plain_product(random_, a_dtype, b_dtype, rows, kCols, 1040);
      const Expected expected(product);
      for (const std::string_view layout : {"mk_kn", "mk_nk", "km_kn", "km_nk"}) {
        record_.check("gemm", text("{}, layout {}", describe(product), layout), [&] {
          const Tensor a = layout.starts_with("mk") ? upload(product.a) : upload_by_columns(product.a);
          const Tensor b = layout.ends_with("kn") ? upload(product.b) : upload_by_columns(product.b);
          const GemmOptions options{.scale_a = upload(product.scale_a),
                                    .scale_b = upload(product.scale_b),
                                    .out = upload(filled(kNan, product.out_dtype, {rows, kCols}))};
          return expected.fault_in(gemm(a, b, options, context_));
        });
      }
    }
  }

  void check_rounded(const Encoding& encoding, Activations activations) {
    const auto rounds = [&](const KernelInfo& kernel) { return rounding_of(kernel.name) == activations; };
    if (std::ranges::none_of(device_.kernels, rounds)) return;
    const auto check = [&](Product product) {
      product.activations = activations;
      check_product(product);
    };
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      check(random_product(random_, encoding, dtype, random_.integer(33, 128), {40, 320}));
      check(random_product(random_, encoding, dtype, random_.integer(129, 300), {40, 320}));
      // Long enough for sums to be carried out of the tensor cores.
      check(random_product(random_, encoding, dtype, random_.integer(1, 40), {24, 2304}));
    }
    Product experts = random_product(random_, encoding, DType::kBFloat16, 48, {4, 40, 256});
    experts.offsets = integers_of({3, 3, 45, 46}, DType::kInt32);
    check(experts);
  }

  void check_product(const Product& product) {
    const Expected expected(product, product.activations);
    for (const KernelInfo& kernel : device_.kernels) {
      if (!kernel.is_opt_in && rounding_of(kernel.name) == product.activations)
        check_product(product, expected, kernel.name);
    }
  }

  void check_product(const Product& product, const Expected& expected, const std::string& kernel) {
    record_.check("kernel " + kernel, describe(product), [&] {
      const PackedWeight w = pack(upload(product.w), context_);
      const std::optional<Tensor> bias = upload(product.bias);
      const LinearOptions options{.out = upload(filled(kNan, product.out_dtype, product.out_shape())),
                                  .activations = product.activations};
      const auto multiply = [&](const auto& x) {
        return expected.fault_in(
            product.offsets ? grouped_linear(x, w, upload(*product.offsets), bias, options, forcing(kernel))
                            : linear(x, w, bias, options, forcing(kernel)));
      };
      return product.quantized_x ? multiply(upload(*product.quantized_x)) : multiply(upload(product.x));
    });
  }

  /// As a transformer has them: q, k and v after a norm, a gate and its up, and a layer with a residual.
  void check_whole_layers(const Encoding& encoding, const Tensor& x) {
    constexpr int64_t kRows = 64;
    const auto [tokens, cols] = std::pair(x.shape()[0], x.shape()[1]);
    const auto check = [&](int count, std::string_view step, LinearOptions options) {
      std::vector<HostLayer> layers;
      while (std::ssize(layers) < count) layers.push_back(random_layer(random_, encoding, {kRows, cols}));
      const Estimates expected = estimate_linear(x, layers, options);
      const std::string details =
          text("{} of w {}; x {}; {}", count, describe(layers[0].weight), describe(x), step);
      record_.check("whole layers", details, [&] {
        std::vector<Layer> on_device;
        on_device.reserve(count);
        for (const HostLayer& layer : layers) on_device.push_back(packed(layer));
        if (options.norm) options.norm->weight = upload(options.norm->weight);
        options.residual = upload(options.residual);
        options.out = upload(filled(kNan, x.dtype(), {tokens, std::ssize(expected) / tokens}));
        return fault_in(linear(upload(x), on_device, options, context_), expected);
      });
    };
    check(3, "norm", {.norm = RmsNorm{random_tensor(random_, x.dtype(), {cols}, 2), 0.01F}});
    check(2, "gate", {.gate = Gate::kSilu});
    check(1, "residual", {.residual = random_tensor(random_, x.dtype(), {tokens, kRows})});
  }

  void check_expert_block(const Encoding& encoding, const Tensor& x) {
    constexpr int64_t kExperts = 4;
    constexpr int64_t kInner = 64;
    const auto [tokens, cols] = std::pair(x.shape()[0], x.shape()[1]);
    const HostLayer up = random_layer(random_, encoding, {kExperts, 2 * kInner, cols});
    const HostLayer down = random_layer(random_, encoding, {kExperts, cols, kInner});
    const Tensor weights = random_tensor(random_, DType::kFloat32, {tokens, 2});
    const Tensor chosen = Tensor::empty(DType::kInt64, weights.shape());
    const std::span indexes(chosen.data<int64_t>(), chosen.numel());
    for (int64_t& index : indexes) index = random_.integer(0, kExperts - 1);
    const Estimates expected = estimate_expert_block(x, up, down, indexes, weights, {});
    record_.check("expert_block", text("up {}; x {}", describe(up.weight), describe(x)), [&] {
      const ExpertBlockOptions options{.out = upload(filled(kNan, x.dtype(), x.shape()))};
      return fault_in(expert_block(upload(x), packed(up), packed(down), upload(chosen), upload(weights),
                                   options, context_),
                      expected);
    });
  }

  const DeviceInfo& device_;
  const Context& context_;
  Record& record_;
  Random random_{1};
};

}  // namespace

std::vector<Verdict> selftest(const DeviceInfo& device, const Context& context,
                              std::chrono::duration<double> time_limit) {
  // Nothing can interrupt a wait for a hung kernel, so the worker owns all that it uses and may be left
  // behind.
  const auto record = std::make_shared<Record>();
  std::thread([device, context, record] {
    try {
      Selftest(device, context, *record).run();
      record->finish({});
    } catch (...) {
      record->finish(std::current_exception());
    }
  }).detach();
  return record->await(time_limit);
}

}  // namespace nybble::checks
