// By default SYCL lets division and square roots be off by a few units, lets a device flush subnormals, and
// does not say which threads form a sub-group. The build asks for what the kernels need, but the driver
// compiles them, and its options can be changed from the environment. So each device is tried once, before
// its first use.

#include "formats/float64.hpp"
#include "formats/updates.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {
namespace {

constexpr int kProbes = 256;

/// From 1 up to 2, with all bits in use.
constexpr float operand(uint32_t index) { return float_of(bits_of(1) | scramble(index + 1) >> 9); }

struct Results {
  float quotient, root, product_less_one, subnormal;
  uint32_t mirrored_thread;
};

struct Probe {
  Results* results;

  NYBBLE_DEVICE void operator()() const {
    const uint32_t i = thread_index();
    const float a = operand(i);
    const float b = operand(i + kProbes);
    results[i] = {a / b, square_root(a), a * b - 1, float_of(i + 1) * a, shuffle_xor(i, kWaveSize - 1)};
  }
};

/// SoftFloat64 is the judge, since this thread may have been told to flush subnormals too.
std::string_view fault_in(const Results& got, uint32_t i) {
  const auto differs = [](float x, SoftFloat64 exact) {
    return bits_of(x) != bits_of(static_cast<float>(exact));
  };
  const SoftFloat64 a = operand(i);
  const SoftFloat64 b = operand(i + kProbes);
  if (got.mirrored_thread != (i ^ (kWaveSize - 1))) return "does not form sub-groups of 32 neighbours";
  if (differs(got.subnormal, float_of(i + 1) * a)) return "flushes subnormals to zero";
  if (differs(got.quotient, a / b)) return "does not round division correctly";
  if (differs(got.root, square_root(operand(i)))) return "does not round square roots correctly";
  if (differs(got.product_less_one, static_cast<float>(a * b) - 1)) return "fuses multiplies with additions";
  return {};
}

}  // namespace

std::string_view find_fault(sycl::queue& queue) {
  const auto release = [&](Results* memory) { sycl::free(memory, queue); };
  const std::unique_ptr<Results[], decltype(release)> results(sycl::malloc_host<Results>(kProbes, queue),
                                                              release);
  if (!results) fail_to("allocate memory", "the host has none left");
  enqueue(Probe{results.get()}, {.threads = kProbes}, queue);
  queue.wait_and_throw();
  for (uint32_t i = 0; i < kProbes; ++i) {
    if (const std::string_view fault = fault_in(results[i], i); !fault.empty()) return fault;
  }
  return {};
}

}  // namespace nybble::gpu
