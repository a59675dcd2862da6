#include "cli/selftest.hpp"

#include <cstring>

#include "checkpoint/views.hpp"
#include "cli/checking.hpp"
#include "ops/parts.hpp"

namespace nybble::cli {
namespace {

// More than one tile each way, and ragged in rows and tokens.
constexpr int64_t kRows = 136;
constexpr int64_t kCols = 384;
constexpr std::array<int64_t, 6> kBatches = {1, 7, 16, 33, 70, 131};

/// One format and type of activations, with the right answers.
struct Case {
  Format format;
  Tensor original;
  QuantizedTensor q;
  Tensor decoded;
  Tensor x;
  std::vector<Expected> products;

  Case(Format weight_format, DType dtype)
      : format(weight_format),
        original(gaussian({kRows, kCols}, dtype)),
        q(quantize(original, format)),
        decoded(dequantize(q, DType::kFloat32)),
        x(gaussian({kBatches.back(), kCols}, dtype)) {
    for (int64_t i = 0; i < kBatches.back() * kRows; ++i)
      products.emplace_back(x, i / kRows, decoded, i % kRows, format);
  }
};

void check_conversions(const Case& known, Device device) {
  const auto check = [](const Tensor& found, const Tensor& wanted, std::string_view what) {
    if (std::memcmp(found.to({}).data(), wanted.data(), static_cast<size_t>(wanted.nbytes())) != 0) {
      fail<Error>("{} differ from the CPU's", what);
    }
  };
  const QuantizedTensor q = quantize(known.original.to(device), known.format);
  check(q.codes, known.q.codes, "the codes");
  check(q.scales, known.q.scales, "the scales");
  check(dequantize(pack(q), DType::kFloat32), known.decoded, "the decoded values");
}

void check_kernel(const Case& known, Device device, std::string_view kernel) {
  const Context context{.overrides = {.kernel = kernel}};
  const PackedWeight w = pack(moved(known.q, device, {}));
  for (const int64_t batch : kBatches) {
    const Tensor x = checkpoint::rows_of(known.x, {0, 0, batch}).to(device);
    const Tensor y = linear(x, w, {}, {.out_dtype = DType::kFloat32}, context).to({});
    for (int64_t i = 0; i < y.numel(); ++i) {
      const Expected& expected = known.products[static_cast<size_t>(i)];
      if (expected.allows(y.data<float>()[i])) continue;
      fail<Error>("at batch {}, output [{}, {}] is {}, not {}", batch, i / kRows, i % kRows,
                  y.data<float>()[i], expected.value);
    }
  }
}

}  // namespace

Outcome selftest(const std::vector<DeviceInfo>& devices) {
  std::vector<Case> cases;
  for (const Format format :
       {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8, Format::kNf4, Format::kFp4, Format::kFp8}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) cases.emplace_back(format, dtype);
  }
  Outcome outcome{.json = {{"checks", Json::array()}}};
  std::vector<std::vector<std::string>> rows;
  const auto record = [&](Device device, const std::string& name,
                          const std::function<void(const Case&)>& check) {
    std::string fault;
    for (auto known = cases.begin(); known != cases.end() && fault.empty(); ++known) {
      try {
        check(*known);
      } catch (const Error& error) {
        fault = text("{} with {}: {}", name_of(known->format), name_of(known->x.dtype()), error.what());
      }
    }
    outcome.is_healthy &= fault.empty();
    outcome.json["checks"].push_back(
        {{"device", name_of(device)}, {"name", name}, {"fault", fault.empty() ? Json() : Json(fault)}});
    rows.push_back({name_of(device), name, fault.empty() ? "passed" : "FAILED: " + fault});
  };
  for (const DeviceInfo& info : devices) {
    record(info.device, "quantize, pack, dequantize",
           [&](const Case& known) { check_conversions(known, info.device); });
    for (const KernelInfo& kernel : info.kernels) {
      record(info.device, kernel.name,
             [&](const Case& known) { check_kernel(known, info.device, kernel.name); });
    }
  }
  outcome.text = table("<<<", rows);
  return outcome;
}

}  // namespace nybble::cli
