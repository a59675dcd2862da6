// Kernels on the tcgen05 header, each run as it should be and with the faults that the simulator must expose.

#include "nybble/device/tcgen05.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "gpu/hopper/async.hpp"

// Just enough of CUDA for the manual's kernel, whose `extern __shared__ Shared storage[]` becomes a pointer.
#define __global__                         // NOLINT(bugprone-reserved-identifier)
#define __shared__                         // NOLINT(bugprone-reserved-identifier)
#define __syncwarp nybble::gpu::sync_wave  // NOLINT(bugprone-reserved-identifier)
#define threadIdx std::bit_cast<Index>(nybble::gpu::thread_index())
#define storage (*simulated_storage)
struct Index {
  uint32_t x;
};
#include "tcgen05/example.cu"
Shared storage[] = nullptr;

namespace nybble::gpu {
namespace {

using tc::Kind;
using tc::Mma;
using tc::Swizzle;
using tc::TensorAddress;
using tc::Type;

constexpr int kThreads = 128;

/// "", or the simulator's complaint.
std::string run(const std::function<void()>& kernel, int threads = kThreads, int shared_bytes = 64 << 10) {
  sim::cluster.code = device::sm(100, device::Suffix::kArchitecture);
  try {
    sim::run({.shared_bytes = shared_bytes, .threads = threads}, 32, kernel);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void expect_fault(std::string_view symptom, const std::string& found) {
  EXPECT_NE(found.find(symptom), std::string::npos)
      << "wanted \"" << symptom << "\", found \"" << found << '"';
}

/// Row-major A and then B, in numbers so small that every sum is exact.
struct Problem {
  Mma mma;
  int row_bytes;
  int k = row_bytes / 32 * mma.k();
  int blocks = mma.block == 0 ? 0 : k / mma.block;
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  std::vector<float> values;

  Problem(const Mma& multiply, int bytes) : mma(multiply), row_bytes(bytes) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
    float scale = 1;
    for (int i = 0; i < (mma.m + mma.n) * k; ++i) {
      const uint32_t code = random() % 16;
      if (mma.block == 0) {
        const uint32_t wide = (mma.a == Type::kF16 ? Float16::encode : BFloat16::encode)(E2M1::decode(code));
        codes.insert(codes.end(), {static_cast<uint8_t>(wide), static_cast<uint8_t>(wide >> 8)});
      } else {
        if (i % mma.block == 0) {
          scales.push_back(mma.scale == Type::kUe4M3 ? 0x38 + random() % 4 * 4 : 126 + random() % 3);
          scale = (mma.scale == Type::kUe4M3 ? E4M3::decode : E8M0::decode)(scales.back());
        }
        if (i % 2 == 0) codes.push_back(0);
        codes.back() |= code << i % 2 * 4;
      }
      values.push_back(E2M1::decode(code) * scale);
    }
  }

  [[nodiscard]] std::vector<float> product() const {
    std::vector<float> d(static_cast<size_t>(mma.m) * mma.n);
    for (int i = 0; i < mma.m * mma.n; ++i) {
      d[i] = std::inner_product(&values[i / mma.n * k], &values[i / mma.n * k] + k,
                                &values[(mma.m + i % mma.n) * k], 0.0F);
      if (mma.negate_a) d[i] = -d[i];
    }
    return d;
  }
};

enum class Slip : uint8_t {
  kNone,
  kNoProxyFence,
  kNoWait,
  kNoFenceAfter,
  kOperandOverwritten,
  kScalesOverwritten,
  kWrongScaleColumn,
  kAccumulatesAtFirst
};

template <Mma kMma, int kRowBytes, Swizzle kSwizzle>
struct Product {
  static constexpr int kK = kRowBytes / 32 * kMma.k();
  using A = tc::KMajorTile<kMma.m, kRowBytes, kSwizzle>;
  using B = tc::KMajorTile<kMma.n, kRowBytes, kSwizzle>;
  using AScales = tc::ScaleTile<kMma, kMma.m, kK>;
  using BScales = tc::ScaleTile<kMma, kMma.n, kK>;

  struct Storage {
    alignas(1024) uint8_t a[A::kBytes];
    alignas(1024) uint8_t b[B::kBytes];
    uint8_t a_scales[4096];
    uint8_t b_scales[4096];
    Barrier done;
    TensorAddress slot;
  };

  Slip slip = Slip::kNone;
  Problem problem{kMma, kRowBytes};
  std::vector<float> d = std::vector<float>(size_t{kMma.m} * kMma.n);

  template <class Layout>
  static void fill(uint8_t* to, const uint8_t* from, int rows, int width) {
    for (int i = 0; i < rows * width; ++i) to[Layout::offset(i / width, i % width)] = from[i];
  }

  void stage(Storage& shared) const {
    fill<A>(shared.a, problem.codes.data(), kMma.m, kRowBytes);
    fill<B>(shared.b, &problem.codes[A::kBytes], kMma.n, kRowBytes);
    if constexpr (kMma.is_block_scaled()) {
      fill<AScales>(shared.a_scales, problem.scales.data(), kMma.m, problem.blocks);
      fill<BScales>(shared.b_scales, &problem.scales[kMma.m * problem.blocks], kMma.n, problem.blocks);
    }
    shared.done.init(1);
    if (slip != Slip::kNoProxyFence) tc::fence_shared_stores();
  }

  void issue(Storage& shared, TensorAddress sums) const {
    for (int step = 0; step < A::kSteps; ++step) {
      const tc::SharedDescriptor a = A::descriptor(tc::shared_address(shared.a), step);
      const tc::SharedDescriptor b = B::descriptor(tc::shared_address(shared.b), step);
      const bool accumulate = step > 0 || slip == Slip::kAccumulatesAtFirst;
      if constexpr (kMma.is_block_scaled()) {
        const TensorAddress a_scales = sums.plus_columns(256);
        const TensorAddress b_scales = a_scales.plus_columns(AScales::kColumns);
        if (step == 0 || slip == Slip::kScalesOverwritten) {
          tc::cp(AScales(), a_scales, tc::shared_address(shared.a_scales));
          tc::cp(BScales(), b_scales, tc::shared_address(shared.b_scales));
        }
        tc::mma<kMma>(sums, a, b, AScales::scales(a_scales, step),
                      BScales::scales(b_scales, slip == Slip::kWrongScaleColumn ? 0 : step), accumulate);
      } else {
        tc::mma<kMma>(sums, a, b, accumulate);
      }
    }
    tc::commit(&shared.done.state);
    if (slip == Slip::kOperandOverwritten) shared.b[0] ^= 1;
  }

  void kernel() {
    auto& shared = at<Storage>(shared_memory());
    if (thread_index() == 0) stage(shared);
    const tc::Allocation<512> memory(&shared.slot);
    if (thread_index() == 0) issue(shared, memory.address());
    if (slip != Slip::kNoWait) shared.done.wait(0);
    if (slip != Slip::kNoFenceAfter) tc::fence_after_thread_sync();
    if (slip == Slip::kNoWait) sync_block();
    uint32_t lane[256];
    for (int col = 0; col < kMma.n; col += 8)
      tc::ld(at<uint32_t[8]>(lane + col), memory.warp_address().plus_columns(col));
    tc::wait_ld();
    for (int row = 0; row < kMma.m; ++row) {
      if (tc::place_of_sum<kMma>({}, row, 0).lane() == static_cast<int>(thread_index()))
        std::memcpy(&d[row * kMma.n], lane, sizeof(float) * kMma.n);
    }
  }

  /// "right", "wrong", or the simulator's complaint.
  std::string outcome() {
    const std::string complaint = run([&] { kernel(); }, kThreads, sizeof(Storage));
    return !complaint.empty() ? complaint : d == problem.product() ? "right" : "wrong";
  }
};

template <Mma kMma, int kRowBytes = 128, Swizzle kSwizzle = Swizzle::k128>
std::string multiply_with(Slip slip = Slip::kNone) {
  return Product<kMma, kRowBytes, kSwizzle>{slip}.outcome();
}

constexpr Mma fp4(Kind kind, int n, Type scale, int block) {
  return {.kind = kind, .m = 128, .n = n, .a = Type::kE2M1, .scale = scale, .block = block};
}

constexpr Mma kSmall = fp4(Kind::kMxf4Nvf4, 8, Type::kUe4M3, 16);
constexpr Mma kHalf{.kind = Kind::kF16, .m = 128, .n = 24, .a = Type::kF16};

TEST(Tcgen05, TheManualsKernel) {
  const Problem problem(kNvfp4, kRowBytes);
  const std::vector<float> wanted = problem.product();
  for (int schedule = 0; schedule < 4; ++schedule) {
    std::vector<float> d(wanted.size());
    const auto kernel = [&] {
      simulated_storage = &at<Shared[]>(shared_memory());
      multiply(problem.codes.data(), problem.scales.data(), d.data());
    };
    ASSERT_EQ(run(kernel, kThreads, sizeof(Shared)), "");
    ASSERT_EQ(d, wanted);
  }
}

TEST(Tcgen05, EveryModelledMultiplyIsExact) {
  EXPECT_EQ(multiply_with<kSmall>(), "right");
  EXPECT_EQ((multiply_with<fp4(Kind::kMxf4Nvf4, 256, Type::kUe4M3, 16), 64, Swizzle::k32>()), "right");
  EXPECT_EQ((multiply_with<fp4(Kind::kMxf4Nvf4, 40, Type::kUe8M0, 16), 64, Swizzle::kNone>()), "right");
  EXPECT_EQ((multiply_with<fp4(Kind::kMxf4Nvf4, 16, Type::kUe8M0, 32), 256>()), "right");
  EXPECT_EQ((multiply_with<fp4(Kind::kMxf4, 192, Type::kUe8M0, 32), 128, Swizzle::k64>()), "right");
  EXPECT_EQ(multiply_with<kHalf>(), "right");
  EXPECT_EQ((multiply_with<Mma{.kind = Kind::kF16, .m = 64, .n = 8, .a = Type::kBf16, .negate_a = true}>()),
            "right");
}

TEST(Tcgen05, SlipsInAMultiply) {
  for (int schedule = 0; schedule < 4; ++schedule) {
    expect_fault("no fence_shared_stores()", multiply_with<kSmall>(Slip::kNoProxyFence));
    expect_fault("missing wait: ld follows mma", multiply_with<kSmall>(Slip::kNoWait));
    expect_fault("missing fence::after_thread_sync: ld follows mma",
                 multiply_with<kSmall>(Slip::kNoFenceAfter));
    expect_fault("changes while the tensor core reads it", multiply_with<kSmall>(Slip::kOperandOverwritten));
    expect_fault("missing wait: cp follows", multiply_with<kSmall>(Slip::kScalesOverwritten));
    EXPECT_EQ(multiply_with<kSmall>(Slip::kWrongScaleColumn), "wrong");
    EXPECT_EQ(multiply_with<kSmall>(Slip::kAccumulatesAtFirst), "wrong");
  }
}

TensorAddress* slot() { return &at<TensorAddress>(shared_memory(), 32 << 10); }

/// Runs `body` in a block that holds 64 columns.
std::string with_memory(const std::function<void(const tc::Allocation<64>&)>& body, int threads = kThreads) {
  return run([&] { body(tc::Allocation<64>(slot())); }, threads);
}

TEST(Tcgen05, AnOperandMayArriveByABulkCopy) {
  const std::shared_ptr<void> source = sim::allocate_guarded(512, 16);
  std::memset(source.get(), 7, 512);
  const auto outcome = [&](bool waits) {
    return with_memory([&](const auto& memory) {
      auto& [landed, done] = at<Barrier[2]>(shared_memory(), 512);
      if (thread_index() == 0) {
        std::memset(shared_memory(), 0, 512);  // An earlier lap's.
        tc::fence_shared_stores();
        landed.init(1);
        done.init(1);
        landed.arrive_expecting(512);
        bulk_copy(shared_memory(), source.get(), 512, landed, 0);
        if (waits) landed.wait(0);
        tc::cp<tc::CopyShape::k32x128b>(memory.address(), tc::shared_descriptor({0, 16, 128}));
        tc::commit(&done.state, 1);
      }
      sync_block();
      done.wait(0);
      tc::fence_after_thread_sync();
      uint32_t words[4];
      tc::ld(words, memory.warp_address());
      tc::wait_ld();
      EXPECT_EQ(words[3], 0x07070707U);
    });
  };
  EXPECT_EQ(outcome(true), "");
  expect_fault("before its copy has landed", outcome(false));
}

TEST(Tcgen05, RegistersMeetTheCellsThatTheHeaderNames) {
  const std::string complaint = with_memory([](const auto& memory) {
    uint32_t words[16];
    for (int i = 0; i < 16; ++i)
      words[i] = tc::place_of_register(tc::Shape::k32x32b, memory.warp_address(), lane_index(), i).bits;
    tc::st(memory.warp_address(), words);
    tc::wait_st();
    const TensorAddress from = memory.warp_address().plus_lanes(16);
    uint32_t found[8];
    tc::ld<tc::Shape::k16x256b>(found, from);
    tc::wait_ld();
    for (int i = 0; i < 8; ++i)
      EXPECT_EQ(found[i], tc::place_of_register(tc::Shape::k16x256b, from, lane_index(), i).bits);
  });
  EXPECT_EQ(complaint, "");
}

TEST(Tcgen05, HandingCellsToAnotherWarp) {
  enum Step : uint8_t { kNothing, kWait, kFenceBefore, kFenceAfter };
  // Warps 0 and 4 reach the same lanes. At least one of them writes.
  const auto outcome = [](bool first_loads, Step dropped) {
    return with_memory(
        [&](const auto& memory) {
          uint32_t word[1] = {};
          if (thread_index() < 32) {
            first_loads ? tc::ld(word, memory.address()) : tc::st(memory.address(), word);
            if (dropped != kWait) first_loads ? tc::wait_ld() : tc::wait_st();
            if (dropped != kFenceBefore || lane_index() != 5) tc::fence_before_thread_sync();
          }
          sync_block();
          if (thread_index() < kThreads) return;
          if (dropped != kFenceAfter || lane_index() != 5) tc::fence_after_thread_sync();
          first_loads ? tc::st(memory.address(), word) : tc::ld(word, memory.address());
          first_loads ? tc::wait_st() : tc::wait_ld();
        },
        kThreads + 32);
  };
  for (const bool first_loads : {false, true}) {
    EXPECT_EQ(outcome(first_loads, kNothing), "");
    expect_fault("missing wait", outcome(first_loads, kWait));
    expect_fault("missing fence::before_thread_sync", outcome(first_loads, kFenceBefore));
    expect_fault("missing fence::after_thread_sync", outcome(first_loads, kFenceAfter));
  }
}

TEST(Tcgen05, CellsThatAWarpMayNotReach) {
  const auto load_from = [](TensorAddress (*address)(const tc::Allocation<64>&), bool waits = true) {
    return with_memory([&](const auto& memory) {
      float values[8];
      tc::ld(values, address(memory));
      if (waits) tc::wait_ld();
    });
  };
  EXPECT_EQ(load_from([](const auto& memory) { return memory.warp_address().plus_columns(56); }), "");
  expect_fault("outside any allocation",
               load_from([](const auto& memory) { return memory.warp_address().plus_columns(57); }));
  expect_fault("outside any allocation", load_from([](const auto& memory) {
                 return TensorAddress{}.plus_lanes(memory.warp_address().lane());
               }));
  expect_fault("outside the warp's quarter", load_from([](const auto& memory) { return memory.address(); }));
  expect_fault("lanes differ",
               load_from([](const auto& memory) { return memory.warp_address().plus_lanes(lane_index()); }));
  expect_fault("dealloc before an ld",
               load_from([](const auto& memory) { return memory.warp_address(); }, false));
}

TEST(Tcgen05, RulesOfAllocation) {
  const auto after_alloc = [](void (*rest)()) { return run([&] { tc::alloc<256>(slot()), rest(); }, 32); };
  EXPECT_EQ(after_alloc([] { tc::dealloc<256>(*slot()); }), "");
  expect_fault("still allocated", after_alloc([] {}));
  expect_fault("no allocation", after_alloc([] { tc::dealloc<128>(*slot()); }));
  expect_fault("larger than the one before", after_alloc([] { tc::alloc<512>(slot()); }));
  expect_fault("relinquished", after_alloc([] { tc::relinquish_alloc_permit(), tc::alloc<32>(slot()); }));
  expect_fault("waits for room", after_alloc([] { tc::alloc<256>(slot()), tc::alloc<32>(slot()); }));
  expect_fault("deadlock", run([] {
                 if (thread_index() == 0) tc::alloc<32>(slot());
               }));
}

TEST(Tcgen05, NonsenseThatTheAssemblerAccepts) {
  const auto outcome = [](uint64_t a, uint32_t descriptor, int scale_column = 32) {
    return with_memory([&](const auto& memory) {
      if (thread_index() != 0) return;
      const uint32_t scales = memory.address().bits + scale_column;
      sim::execute_mma(
          "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16",
          {memory.address().bits, a, false, 0x4000'4040'0001'0000, descriptor, false, {scales, scales}});
    });
  };
  constexpr uint64_t kTile = 0x4000'4040'0001'0000;
  constexpr uint32_t kMultiply = 0x0802'0480;
  expect_fault("dealloc before an mma", outcome(kTile, kMultiply));  // The operands are sound.
  expect_fault("no shared-memory descriptor", outcome(~uint64_t{0}, kMultiply));
  expect_fault("no shared-memory descriptor", outcome(kTile ^ uint64_t{1} << 46, kMultiply));
  expect_fault("misaligned access: a tile", outcome(kTile + 128 / 16, kMultiply));
  expect_fault("out of bounds", outcome(kTile + (60 << 10) / 16, kMultiply));
  expect_fault("no instruction descriptor", outcome(kTile, ~0U));
  expect_fault("no instruction descriptor",
               outcome(kTile, kMultiply | 5 << 7));  // E2M1's code in other kinds.
  expect_fault("no instruction descriptor", outcome(kTile, kMultiply | 2 << 4));  // Four scales from byte 2.
  expect_fault("misaligned access: scales", outcome(kTile, kMultiply, 33));
}

TEST(Tcgen05, AnotherGpuHasNone) {
  expect_fault("has no tcgen05", run([] { sim::cluster.code = device::sm(90), tc::wait_ld(); }));
}

TEST(Tcgen05, FormsThatAreNotModelledAreRefused) {
  static constexpr tc::SharedDescriptor kTile = tc::KMajorTile<128, 128>::descriptor(0);
  static uint32_t words[2];
  const std::initializer_list<void (*)(TensorAddress)> forms = {
      [](TensorAddress) { tc::alloc<32, tc::CtaGroup::kTwo>(slot()); },
      [](TensorAddress d) { tc::shift_down(d); },
      [](TensorAddress d) { tc::cp<tc::CopyShape::k128x256b>(d, kTile); },
      [](TensorAddress d) { tc::ld<tc::Shape::k16x64b>(words, d); },
      [](TensorAddress d) { tc::st<tc::Shape::k32x32b, tc::Packing::k16Bits>(d, words); },
      [](TensorAddress d) { tc::mma<kHalf>(d, d, kTile, false); },
      [](TensorAddress d) { tc::mma<kHalf>(d, kTile, kTile, false, tc::DisabledLanes<>{}); },
      [](TensorAddress d) {
        tc::mma<Mma{.kind = Kind::kTf32, .m = 64, .n = 8, .a = Type::kTf32}>(d, kTile, kTile, false);
      },
      [](TensorAddress d) {
        tc::mma<Mma{.kind = Kind::kF16, .m = 64, .n = 8, .a = Type::kF16, .transpose_b = true}>(d, kTile,
                                                                                                kTile, false);
      },
      [](TensorAddress d) {
        tc::mma<Mma{.kind = Kind::kF16, .m = 64, .n = 64, .a = Type::kF16, .weight_stationary = true}>(
            d, kTile, kTile, false);
      },
  };
  for (const auto form : forms) {
    expect_fault("is not modelled", with_memory([&](const auto& memory) { form(memory.address()); }, 32));
  }
}

}  // namespace
}  // namespace nybble::gpu
