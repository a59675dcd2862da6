#include "backend/backend.hpp"

#include <cstring>
#include <new>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/training.hpp"
#include "formats/reference.hpp"
#include "os/memory.hpp"

namespace nybble {
namespace {

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<std::string> targets() const override {
    std::vector<std::string> names;
    for (const cpu::InstructionSet& set : cpu::instruction_sets()) names.emplace_back(set.name);
    return names;
  }

  [[nodiscard]] std::vector<DeviceInfo> devices() const override {
    DeviceInfo info{.name = "CPU"};
    for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
      if (set.runs_here()) info.kernels.push_back({std::string(set.name), set.proof});
    }
    info.architecture = info.kernels.front().name;
    return {info};
  }

  [[nodiscard]] const Training& training() const override { return cpu::training(); }

  void synchronize(const Call& /*call*/) const override {}

  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes, const Call& /*call*/) const override {
    constexpr std::align_val_t kAlignment{64};
    void* memory = ::operator new(bytes, kAlignment);
    os::prefer_huge_pages(memory, bytes);
    return {memory, [](void* data) { ::operator delete(data, kAlignment); }};
  }

  void zero(void* data, size_t bytes, const Call& /*call*/) const override {
    os::prefer_huge_pages(data, bytes);  // this is where a packed weight is first written
    std::memset(data, 0, bytes);
  }

  void copy(const Tensor& from, const Tensor& to, const Call& call) const override {
    cpu::copy(from, to, call);
  }

  void gather_columns(const ColumnGather& gather, const Call& call) const override {
    cpu::gather_columns(gather, call);
  }

  void invert_order(const OrderInverse& inverse, const Call& /*call*/) const override {
    for (int64_t entry = 0; entry < inverse.entries(); ++entry) inverse.place(entry);
  }

  void choose_global_scale(const Source& x, const QuantizedView& q, const Call& call) const override {
    *q.global.data = Nvfp4::global_for(cpu::finite_absmax(x, q, call), q.global.divides);
  }

  void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Call& call) const override {
    cpu::quantize(x, q, rule, call);
  }

  void round_codes(const Source& x, const QuantizedView& q, const Call& call) const override {
    cpu::round_codes(x, q, call);
  }

  void choose_nested_offset(const float* scales, const QuantizedView& q,
                            const Call& /*call*/) const override {
    *q.nested_offset = reference::finite_mean(scales, ceil_div(q.numel(), q.block_cols));
  }

  void nest_scales(const float* scales, const QuantizedView& q, const Call& call) const override {
    cpu::nest_scales(scales, q, call);
  }

  void dequantize(const PackedView& w, void* out, DType dtype, const Call& call) const override {
    cpu::dequantize(w, out, dtype, call);
  }

  [[nodiscard]] int64_t tile_bytes(const QuantizedView& q) const override { return cpu::tile_bytes(q); }

  PackHints pack(const QuantizedView& q, uint8_t* tiles, const Call& call) const override {
    cpu::pack(q, tiles, call);
    return {};
  }

  void unpack(const PackedView& w, const QuantizedView& q, const Call& call) const override {
    cpu::unpack(w.tiles, q, call);
  }

  void linear(const Linear& problem, const Call& call) const override {
    Linear decoded = problem;
    const std::shared_ptr<void> values = decode_input(decoded.x, call);
    cpu::linear(decoded, call);
  }

  void gemm(const Gemm& problem, const Call& call) const override { cpu::gemm(problem, call); }

  [[nodiscard]] const Blocks& blocks() const override { return cpu::blocks(); }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace nybble
