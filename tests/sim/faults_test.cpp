// Small kernels, each run as it should be and with a planted fault that the simulator must expose.

#include <gtest/gtest.h>

#include <numeric>

#include "gpu/primitives.hpp"
#ifndef NYBBLE_PLATFORM_HIP
#include "gpu/hopper/async.hpp"
#endif

namespace nybble::gpu {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kWords = kBlockThreads * 4;
constexpr int kDataBytes = kWords * sizeof(uint32_t);

/// The word that a thread makes from `in`, where word i is i.
using Body = std::function<uint32_t(const uint32_t* in, uint32_t* shared, uint32_t thread)>;

struct TestKernel {
  static constexpr int kThreads = kBlockThreads;

  const Body& body;
  const uint32_t* in;
  uint32_t* out;

  void operator()() const { out[thread_index()] = body(in, &at<uint32_t>(shared_memory()), thread_index()); }
};

/// "right", "wrong", or the simulator's complaint.
std::string outcome(const Body& body, const std::function<uint32_t(uint32_t)>& wanted,
                    bool overlaps = false) {
  const Context context;
  const Stream stream({gpus()[0].device, context});
  std::vector<uint32_t> out(kBlockThreads);
  for (int attempt = 0; attempt < 2; ++attempt) {  // An allocation's guard changes ends with each.
    const std::shared_ptr<void> in = stream.allocate(kDataBytes);
    const std::shared_ptr<void> spacer = stream.allocate(1);
    auto* words = static_cast<uint32_t*>(in.get());
    std::iota(words, words + kWords, 0U);
    try {
      launch(TestKernel{body, words, out.data()}, {.shared_bytes = kDataBytes + 16, .overlaps = overlaps},
             stream);
    } catch (const Error& error) {
      return error.what();
    }
    for (uint32_t thread = 0; thread < kBlockThreads; ++thread) {
      if (out[thread] != wanted(thread)) return "wrong";
    }
  }
  return "right";
}

/// `kernel` takes whether to misbehave, then a Body's arguments.
template <class Kernel>
void expect_caught(std::string_view symptom, Kernel kernel, const std::function<uint32_t(uint32_t)>& wanted) {
  EXPECT_EQ(outcome(std::bind_front(kernel, false), wanted), "right");
  const std::string found = outcome(std::bind_front(kernel, true), wanted);
  EXPECT_NE(found.find(symptom), std::string::npos) << found;
}

uint32_t own(uint32_t thread) { return thread; }
uint32_t mirrored(uint32_t thread) { return kBlockThreads - 1 - thread; }

TEST(Faults, DroppedBarrier) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* shared, uint32_t thread) {
    shared[thread] = in[thread];
    if (!faulty) sync_block();
    return shared[mirrored(thread)];
  };
  expect_caught("wrong", kernel, mirrored);
}

TEST(Faults, HardCodedWaveSize) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* /*shared*/, uint32_t thread) {
    return wave_max(in[thread], faulty ? 96 - kWaveSize : kWaveSize);
  };
  expect_caught(kWaveSize == 64 ? "wrong" : "a lane that the wave does not have", kernel,
                [](uint32_t thread) { return thread | (kWaveSize - 1); });
}

TEST(Faults, ShuffleThatSomeLanesSkip) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* /*shared*/, uint32_t thread) {
    return faulty && thread == 5 ? 5 : shuffle(in[thread], lane_index());
  };
  expect_caught("deadlock", kernel, own);
}

TEST(Faults, ReadPastGlobalMemory) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* /*shared*/, uint32_t thread) {
    [[maybe_unused]] const volatile uint32_t unused = in[faulty ? kWords : 0];
    return in[thread];
  };
  expect_caught("out of bounds", kernel, own);
}

TEST(Faults, WritePastSharedMemory) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* shared, uint32_t thread) {
    return shared[faulty ? kWords + 4 : thread] = in[thread];
  };
  expect_caught("out of bounds", kernel, own);
}

TEST(Faults, MisalignedChunk) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* /*shared*/, uint32_t thread) {
    return thread + at<Chunk>(in, faulty ? 4 : 0).word[0];
  };
  expect_caught("misaligned", kernel, own);
}

#ifndef NYBBLE_PLATFORM_HIP

TEST(Faults, LanesAssumedToRunInStep) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* shared, uint32_t thread) {
    shared[thread] = in[thread];
    if (!faulty) sync_wave();
    return shared[thread ^ 1];
  };
  expect_caught("wrong", kernel, [](uint32_t thread) { return thread ^ 1; });
}

TEST(Faults, CopyReadBeforeItsWait) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* shared, uint32_t thread) {
    const size_t first = size_t{thread} * 4;
    copy_async(shared + first, in + first);
    commit_copies();
    faulty ? wait_for_copies<1>() : wait_for_copies<0>();
    return shared[first] / 4;
  };
  expect_caught("wrong", kernel, own);
}

TEST(Faults, BarrierThatExpectsTooManyBytes) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* shared, uint32_t thread) {
    auto& landed = at<Barrier>(shared, kDataBytes);
    if (thread == 0) {
      landed.init(1);
      landed.arrive_expecting(kDataBytes + (faulty ? 16 : 0));
      bulk_copy(shared, in, kDataBytes, landed, 0);
    }
    sync_block();
    landed.wait(0);
    return shared[thread];
  };
  expect_caught("deadlock", kernel, own);
}

TEST(Faults, CopyBeforeThePreviousKernelHasEnded) {
  const auto kernel = [](bool faulty, const uint32_t* in, uint32_t* shared, uint32_t thread) {
    if (!faulty) wait_for_predecessor();
    copy_async(shared, in);
    return thread;
  };
  EXPECT_EQ(outcome(std::bind_front(kernel, false), own, true), "right");
  EXPECT_NE(outcome(std::bind_front(kernel, true), own, true).find("previous kernel"), std::string::npos);
}

#endif

}  // namespace
}  // namespace nybble::gpu
