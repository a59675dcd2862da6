#include "checks/product.hpp"
#include "cli/bench.hpp"
#include "cli/timing.hpp"
#include "core/shape.hpp"

namespace nybble::cli {
namespace {

/// Copies of a host matrix on the device, each stored by rows or by columns.
std::vector<Tensor> copies_of(const Tensor& matrix, bool by_rows, int64_t count, Device device,
                              const Context& context) {
  const Tensor stored = by_rows ? matrix : transposed(matrix).to({});
  std::vector<Tensor> copies(count);
  for (Tensor& copy : copies) {
    copy = Tensor::empty(stored.dtype(), stored.shape());
    std::copy_n(stored.data<char>(), stored.nbytes(), copy.data<char>());
    copy = by_rows ? copy.to(device, context) : transposed(copy.to(device, context));
  }
  return copies;
}

/// One result for each split.
void profile(const GemmBenchmark& benchmark, const checks::PlainProduct& product, const std::string& layout,
             const Context& context, Json& results) {
  const Device device = benchmark.device.device;
  const auto [m, n, k] = benchmark.shape;
  const auto moved = [&](const std::optional<Tensor>& scale) {
    return scale ? std::optional(scale->to(device, context)) : scale;
  };
  GemmOptions options{.scale_a = moved(product.scale_a),
                      .scale_b = moved(product.scale_b),
                      .out = Tensor::empty(product.out_dtype, {m, n}, device, context)};
  const int64_t bytes = product.a.nbytes() + product.b.nbytes() + options.out->nbytes();
  const Tensor a = copies_of(product.a, layout.starts_with("mk"), 1, device, context).front();
  const std::vector<Tensor> copies = copies_of(
      product.b, layout.ends_with("kn"), copies_to_outgrow_caches(product.b.nbytes(), 1), device, context);

  const checks::Expected expected(product);
  for (const int split_k : benchmark.splits) {
    options.split_k = split_k;
    if (const checks::Fault fault = expected.fault_in(gemm(a, copies.back(), options, context)))
      fail<Error>("gemm of {} in layout {} with split_k {}: {}", describe(product), layout, split_k, *fault);
    const auto pass = [&] {
      for (const Tensor& b : copies) gemm(a, b, options, context);
    };
    const double seconds = median_seconds(pass, device, context) / static_cast<double>(copies.size());
    results.push_back(
        {{"a", name_of(product.a.dtype())},
         {"b", name_of(product.b.dtype())},
         {"layout", layout},
         {"split_k", split_k},
         {"seconds", seconds},
         {"flops_per_second", 2 * static_cast<double>(m * n) * static_cast<double>(k) / seconds},
         {"bytes_per_second", static_cast<double>(bytes) / seconds}});
  }
}

}  // namespace

Outcome bench(const GemmBenchmark& benchmark, const Context& context) {
  const auto [m, n, k] = benchmark.shape;
  checks::Random random(1);
  Json results = Json::array();
  for (const DType a : benchmark.a_types) {
    for (const DType b : benchmark.b_types) {
      checks::PlainProduct product = checks::random_plain_product(random, a, b, m, n, k);
      product.out_dtype = gemm(Tensor::empty(a, {0, 0}), Tensor::empty(b, {0, 0})).dtype();
      for (const std::string& layout : benchmark.layouts)
        profile(benchmark, product, layout, context, results);
    }
  }

  std::vector<std::vector<std::string>> rows = {{"a", "b", "layout", "split", "time", "TFLOP/s", "GB/s"}};
  for (const Json& result : results) {
    const int split_k = result["split_k"];
    rows.push_back({result["a"], result["b"], result["layout"], split_k == 0 ? "auto" : text("{}", split_k),
                    duration_text(result["seconds"]),
                    text("{:.3g}", result["flops_per_second"].get<double>() / 1e12),
                    text("{:.1f}", result["bytes_per_second"].get<double>() / 1e9)});
  }
  return outcome_on(benchmark.device, text("gemm with M = {}, N = {}, K = {}", m, n, k), results,
                    table("<<<>>>>", rows) + "\nGB/s counts a, b and the result once each.\n");
}

}  // namespace nybble::cli
