#include "backend/backend.hpp"

#include <cstring>
#include <new>

#include "core/fail.hpp"
#include "formats/reference.hpp"

namespace nybble {
namespace {

void copy_from_axis(const Tensor& from, const Tensor& to, size_t axis, const char* source, char* target) {
  const int64_t size = size_of(from.dtype());
  if (axis == from.shape().size()) {
    std::memcpy(target, source, static_cast<size_t>(size));
    return;
  }
  for (int64_t i = 0; i < from.shape()[axis]; ++i) {
    copy_from_axis(from, to, axis + 1, source + i * from.strides()[axis] * size,
                   target + i * to.strides()[axis] * size);
  }
}

void multiply(const Linear& p, int64_t matrix, int64_t first, int64_t last) {
  Encoded w = p.w.encoded;
  w.global = {};
  std::vector<float> weights(static_cast<size_t>(w.cols));
  for (int64_t n = 0; n < w.rows && first < last; ++n) {
    const int64_t row = matrix * w.rows + n;
    for (int64_t k = 0; k < w.cols; ++k) weights[k] = reference::value(w, row, k);
    for (int64_t token = first; token < last; ++token) {
      float sum = 0;
      for (int64_t k = 0; k < w.cols; ++k) {
        sum += load_float(p.x.data, p.x.dtype, token * p.x.stride + k) * weights[k];
      }
      sum = p.x_scale.at(token).apply(p.w.encoded.global.at(row).apply(sum));
      if (p.bias != nullptr) sum += load_float(p.bias, p.bias_dtype, row);
      store_float(p.y.data, p.y.dtype, token * p.y.stride + n, sum);
    }
  }
}

void fill_rows(const Linear& p, int64_t first, float value) {
  for (int64_t token = first; token < p.tokens; ++token) {
    for (int64_t n = 0; n < p.w.encoded.rows; ++n) {
      store_float(p.y.data, p.y.dtype, token * p.y.stride + n, value);
    }
  }
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<std::string> targets() const override { return {"portable"}; }

  [[nodiscard]] std::vector<DeviceInfo> devices() const override {
    return {{.name = "CPU", .architecture = "portable", .kernels = {{"portable", Proof::kHardware}}}};
  }

  void synchronize(const Call& /*call*/) const override {}

  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes, const Call& /*call*/) const override {
    constexpr std::align_val_t kAlignment{64};
    return {::operator new(bytes, kAlignment), [](void* data) { ::operator delete(data, kAlignment); }};
  }

  void zero(void* data, size_t bytes, const Call& /*call*/) const override { std::memset(data, 0, bytes); }

  void copy(const Tensor& from, const Tensor& to, const Call& /*call*/) const override {
    if (from.is_contiguous() && to.is_contiguous()) {
      std::memcpy(to.data(), from.data(), static_cast<size_t>(from.nbytes()));
    } else {
      copy_from_axis(from, to, 0, from.data<char>(), to.data<char>());
    }
  }

  void choose_global_scale(const Source& x, const Encoded& q, const Call& /*call*/) const override {
    *q.global.data = Nvfp4::global_for(reference::finite_absmax(x, q.total_rows(), q.cols), q.global.divides);
  }

  void quantize(const Source& x, const Encoded& q, ScaleRule rule, const Call& /*call*/) const override {
    reference::quantize(x, q, rule);
  }

  void choose_nested_offset(const float* scales, const Encoded& q, const Call& /*call*/) const override {
    *q.nested_offset = reference::finite_mean(scales, ceil_div(q.numel(), q.block_cols));
  }

  void nest_scales(const float* scales, const Encoded& q, const Call& /*call*/) const override {
    reference::nest_scales(scales, q);
  }

  void dequantize(const Packed& w, void* out, DType dtype, const Call& /*call*/) const override {
    const Encoded& q = w.encoded;
    for (int64_t row = 0; row < q.total_rows(); ++row) {
      for (int64_t col = 0; col < q.cols; ++col) {
        store_float(out, dtype, row * q.cols + col, reference::value(q, row, col));
      }
    }
  }

  [[nodiscard]] int64_t tile_bytes(const Encoded& /*q*/) const override { return 0; }

  std::optional<Tiling> pack(const Encoded& /*q*/, uint8_t* /*tiles*/, const Call& /*call*/) const override {
    return {};
  }

  void unpack(const Packed& /*w*/, const Encoded& /*q*/, const Call& /*call*/) const override {}

  void linear(const Linear& problem, const Call& call) const override {
    if (const std::string_view kernel = call.context.overrides.kernel;
        !kernel.empty() && kernel != "portable") {
      fail("this CPU has no kernel \"{}\"; choose portable", kernel);
    }
    if (problem.offsets == nullptr) return multiply(problem, 0, 0, problem.tokens);
    int64_t first = 0;
    for (int64_t expert = 0; expert < problem.w.encoded.matrices; ++expert) {
      const int64_t last = problem.offset(expert);
      if (last < first || last > problem.tokens) return fill_rows(problem, 0, kNan);
      multiply(problem, expert, first, last);
      first = last;
    }
    fill_rows(problem, first, 0);
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace nybble
