#include "gpu/convert/with_cvt.hpp"
#include "gpu/operations.hpp"
#include "gpu/training/training.hpp"

namespace nybble {
namespace {

using gpu::Stream;

class GpuBlocks final : public Blocks {
 public:
  void prepare(const Preparing& step, const Call& call) const override { gpu::prepare(step, Stream(call)); }
  void finish(const Finishing& step, const Call& call) const override { gpu::finish(step, Stream(call)); }

  void sort(const Routing& routing, const SortedVisits& sorted, const Call& call) const override {
    gpu::sort(routing, sorted, Stream(call));
  }

  void mix(const Mixing& step, const Call& call) const override { gpu::mix(step, Stream(call)); }

  [[nodiscard]] bool try_fused(const FusedLinear& problem, const Call& call) const override {
    return gpu::try_fused(problem, Stream(call));
  }

  [[nodiscard]] bool try_unsorted(const ExpertBlock& block, const Call& call) const override {
    return gpu::try_unsorted(block, Stream(call));
  }
};

class GpuBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<std::string> targets() const override { return gpu::built_targets(); }

  [[nodiscard]] std::vector<DeviceInfo> devices() const override {
    std::vector<DeviceInfo> all;
    for (const gpu::Gpu& one : gpu::gpus()) {
      all.push_back({one.device, one.name, one.architecture, gpu::linear_kernels(one)});
    }
    return all;
  }

  [[nodiscard]] const Training& training() const override { return gpu::training(); }

  void synchronize(const Call& call) const override { Stream(call).synchronize(); }

  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes, const Call& call) const override {
    return Stream(call).allocate(bytes);
  }

  void zero(void* data, size_t bytes, const Call& call) const override { Stream(call).zero(data, bytes); }

  void copy(const Tensor& from, const Tensor& to, const Call& call) const override {
    const Stream stream(call);
    gpu::copy(from, to, stream);
    if (from.device() != to.device()) stream.synchronize();
  }

  void gather_columns(const ColumnGather& gather, const Call& call) const override {
    gpu::gather_columns(gather, Stream(call));
  }

  void invert_order(const OrderInverse& inverse, const Call& call) const override {
    gpu::invert_order(inverse, Stream(call));
  }

  void choose_global_scale(const Source& x, const QuantizedView& q, const Call& call) const override {
    gpu::choose_global_scale(x, q, Stream(call));
  }

  void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Call& call) const override {
    const Stream stream(call);
#ifdef NYBBLE_WITH_BLACKWELL
    if (gpu::blackwell::try_quantize(x, q, rule, stream)) return;
#endif
    gpu::quantize(x, q, rule, stream);
  }

  void round_codes(const Source& x, const QuantizedView& q, const Call& call) const override {
    gpu::round_codes(x, q, Stream(call));
  }

  void choose_nested_offset(const float* scales, const QuantizedView& q, const Call& call) const override {
    gpu::choose_nested_offset(scales, q, Stream(call));
  }

  void nest_scales(const float* scales, const QuantizedView& q, const Call& call) const override {
    gpu::nest_scales(scales, q, Stream(call));
  }

  void dequantize(const PackedView& w, void* out, DType dtype, const Call& call) const override {
    const Stream stream(call);
#ifdef NYBBLE_WITH_BLACKWELL
    if (gpu::blackwell::try_dequantize(w, out, dtype, stream)) return;
#endif
    gpu::dequantize(w, out, dtype, stream);
  }

  [[nodiscard]] int64_t tile_bytes(const QuantizedView& q) const override { return gpu::tile_bytes(q); }

  PackHints pack(const QuantizedView& q, uint8_t* tiles, const Call& call) const override {
    return gpu::pack(q, tiles, Stream(call));
  }

  void unpack(const PackedView& w, const QuantizedView& q, const Call& call) const override {
    gpu::unpack(w, q, Stream(call));
  }

  void linear(const Linear& problem, const Call& call) const override {
    gpu::linear(problem, *this, Stream(call));
  }

  void gemm(const Gemm& problem, const Call& call) const override { gpu::gemm(problem, Stream(call)); }

  [[nodiscard]] const Blocks& blocks() const override { return blocks_; }

 private:
  GpuBlocks blocks_;
};

}  // namespace

#if defined(NYBBLE_PLATFORM_HIP)
const Backend& hip_backend() {
#elif defined(NYBBLE_PLATFORM_SYCL)
const Backend& sycl_backend() {
#else
const Backend& cuda_backend() {
#endif
  static const GpuBackend backend;
  return backend;
}

}  // namespace nybble
