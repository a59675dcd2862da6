#pragma once

// What a GPU can do, for NVIDIA and AMD alike, at compile time and at run time. It needs nothing else of
// nybble.
//
//   constexpr auto target = nybble::device::compile_target();
//   if constexpr (target.has(Feature::kTcgen05)) ...
//   else if constexpr (target.at_least(sm(80)) && !target.is_exactly(sm(87))) ...
//
// Ask for a feature rather than a number: sm_120 is above sm_100, yet has no tcgen05.

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define NYBBLE_DETAIL_ANYWHERE __attribute__((host)) __attribute__((device))
#else
#define NYBBLE_DETAIL_ANYWHERE
#endif

namespace nybble::device {

enum class Vendor : std::uint8_t { kNone, kNvidia, kAmd };

/// NVIDIA's instructions that later GPUs may lack need a suffix. Each level includes those before it.
enum class Suffix : std::uint8_t {
  kNone,
  kFamily,        ///< "f": the code runs on this and later members of its family.
  kArchitecture,  ///< "a": the code runs on this architecture alone.
};

enum class Feature : std::uint8_t {
  kWgmma,
  kTcgen05,
  kFp4Conversion,
  kBlockScaledMma,  ///< By a wave, from registers. tcgen05 has block scaling of its own.
  kMfma,
  kWmma,  ///< AMD's.
};

/// What the hardware's 8-bit float instructions take a byte to mean.
enum class Fp8Flavour : std::uint8_t { kNone, kOcp, kFnuz };

namespace detail {

template <class... Features>
NYBBLE_DETAIL_ANYWHERE constexpr unsigned set_of(Features... features) {
  return (0U | ... | (1U << static_cast<unsigned>(features)));
}

struct Architecture {
  Vendor vendor;
  int number;
  const char* products;
  Fp8Flavour fp8 = Fp8Flavour::kNone;
  unsigned features = 0;
  Suffix features_need = Suffix::kNone;
};

/// An unknown architecture is given only what its vendor promises of every later one.
NYBBLE_DETAIL_ANYWHERE constexpr Architecture architecture(Vendor vendor, int number) {
  constexpr Vendor kNvidia = Vendor::kNvidia;
  constexpr Vendor kAmd = Vendor::kAmd;
  constexpr Fp8Flavour kOcp = Fp8Flavour::kOcp;
  constexpr unsigned kTensorMemory = set_of(Feature::kTcgen05, Feature::kFp4Conversion);
  constexpr unsigned kScaledMma = set_of(Feature::kBlockScaledMma, Feature::kFp4Conversion);
  constexpr unsigned kMfma = set_of(Feature::kMfma);
  constexpr unsigned kWmma = set_of(Feature::kWmma);
  constexpr Architecture kKnown[] = {
      {kNvidia, 75, "T4, GeForce RTX 20"},
      {kNvidia, 80, "A100"},
      {kNvidia, 86, "A10, GeForce RTX 30"},
      {kNvidia, 87, "Jetson Orin"},
      {kNvidia, 89, "L40, GeForce RTX 40", kOcp},
      {kNvidia, 90, "H100, H200", kOcp, set_of(Feature::kWgmma), Suffix::kArchitecture},
      {kNvidia, 100, "B200, GB200", kOcp, kTensorMemory, Suffix::kFamily},
      {kNvidia, 103, "B300, GB300", kOcp, kTensorMemory, Suffix::kFamily},
      {kNvidia, 110, "Thor", kOcp, kTensorMemory, Suffix::kFamily},
      {kNvidia, 120, "GeForce RTX 50, RTX PRO 6000", kOcp, kScaledMma, Suffix::kFamily},
      {kNvidia, 121, "DGX Spark", kOcp, kScaledMma, Suffix::kFamily},
      {kAmd, 0x90a, "Instinct MI200 (CDNA 2)", Fp8Flavour::kNone, kMfma},
      {kAmd, 0x942, "Instinct MI300 (CDNA 3)", Fp8Flavour::kFnuz, kMfma},
      {kAmd, 0x950, "Instinct MI350 (CDNA 4)", kOcp, kMfma | kScaledMma},
      {kAmd, 0x1030, "Radeon RX 6800 and 6900 (RDNA 2)"},
      {kAmd, 0x1100, "Radeon RX 7900 (RDNA 3)", Fp8Flavour::kNone, kWmma},
      {kAmd, 0x1201, "Radeon RX 9070 (RDNA 4)", kOcp, kWmma},
  };
  for (const Architecture& known : kKnown) {
    if (known.vendor == vendor && known.number == number) return known;
  }
  return {vendor, number, "", vendor == kNvidia && number > 89 ? kOcp : Fp8Flavour::kNone};
}

}  // namespace detail

/// What code is compiled for, or what a GPU is. The default is the host.
struct Target {
  Vendor vendor = Vendor::kNone;
  int number = 0;  ///< 90 for sm_90; 0x90a for gfx90a.
  Suffix suffix = Suffix::kNone;

  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr bool is_host() const { return vendor == Vendor::kNone; }
  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr bool is_device() const { return !is_host(); }

  /// Compares architectures, whatever their suffixes. False across vendors.
  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr bool at_least(Target other) const {
    return vendor == other.vendor && number >= other.number;
  }

  /// The same architecture, with at least the suffix of `other`.
  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr bool is_exactly(Target other) const {
    return vendor == other.vendor && number == other.number && suffix >= other.suffix;
  }

  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr bool has(Feature feature) const {
    const detail::Architecture known = detail::architecture(vendor, number);
    return suffix >= known.features_need && (known.features & detail::set_of(feature)) != 0;
  }

  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr Fp8Flavour fp8() const {
    return detail::architecture(vendor, number).fp8;
  }

  /// The compiler's default, which `-mwavefrontsize64` overrides unseen. It is 0 on the host, which must ask
  /// each device before it sizes a launch.
  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr int wave_size() const {
    if (is_host()) return 0;
    return vendor == Vendor::kAmd && number < 0x1000 ? 64 : 32;
  }

  /// Whether machine code for this target runs on `gpu`. PTX without a suffix also runs on any later GPU.
  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr bool runs_on(Target gpu) const {
    const bool serves_family = vendor == Vendor::kNvidia && suffix != Suffix::kArchitecture;
    return gpu.at_least(*this) && (serves_family ? gpu.number / 10 == number / 10 : gpu.number == number);
  }

  /// Such as "H100, H200". Empty if the architecture is unknown.
  [[nodiscard]] NYBBLE_DETAIL_ANYWHERE constexpr const char* products() const {
    return detail::architecture(vendor, number).products;
  }

  friend constexpr bool operator==(const Target&, const Target&) = default;
};

/// CUDA 12's sm_101 is CUDA 13's sm_110, and always goes by the later number.
NYBBLE_DETAIL_ANYWHERE constexpr Target sm(int number, Suffix suffix = Suffix::kNone) {
  return {Vendor::kNvidia, number == 101 ? 110 : number, suffix};
}

/// The digits are hexadecimal: `gfx(0x90a)`, `gfx(0x1100)`.
NYBBLE_DETAIL_ANYWHERE constexpr Target gfx(int number) { return {Vendor::kAmd, number}; }

/// From "sm_90a", "gfx1100" or a runtime's "gfx90a:xnack-". Any other name gives the host.
NYBBLE_DETAIL_ANYWHERE constexpr Target parse_target(const char* name) {
  const bool nvidia = name[0] == 's' && name[1] == 'm' && name[2] == '_';
  if (!nvidia && (name[0] != 'g' || name[1] != 'f' || name[2] != 'x')) return {};
  int number = 0;
  for (name += 3; number < 0x10000; ++name) {
    const bool letter = !nvidia && *name >= 'a' && *name <= 'f';
    if (!letter && (*name < '0' || *name > '9')) break;
    number = number * (nvidia ? 10 : 16) + (letter ? *name - 'a' + 10 : *name - '0');
  }
  if (number == 0) return {};
  if (!nvidia) return *name == '\0' || *name == ':' ? gfx(number) : Target{};
  const Suffix suffix = *name == 'a' ? Suffix::kArchitecture : *name == 'f' ? Suffix::kFamily : Suffix::kNone;
  return name[suffix == Suffix::kNone ? 0 : 1] == '\0' ? sm(number, suffix) : Target{};
}

/// Of the compiler's present pass. A kernel's signature and launch must not depend on it, since the host's
/// pass has to agree with the device's on those.
NYBBLE_DETAIL_ANYWHERE constexpr Target compile_target() {
#if defined(__amdgcn_processor__)
  // A name such as gfx11-generic counts as the oldest architecture of its wave size, which has no features.
  const Target named = parse_target(__amdgcn_processor__);
  return named.is_device() ? named : gfx(__amdgcn_processor__[3] == '9' ? 0x900 : 0x1010);
#elif !defined(__CUDA_ARCH__)
  return {};
  // Before CUDA 12.9, only a macro for each architecture tells of the suffix.
#elif defined(__CUDA_ARCH_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM90_ALL) ||    \
    defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM101_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
  return sm(__CUDA_ARCH__ / 10, Suffix::kArchitecture);
#elif defined(__CUDA_ARCH_FAMILY_SPECIFIC__)
  return sm(__CUDA_ARCH__ / 10, Suffix::kFamily);
#else
  return sm(__CUDA_ARCH__ / 10);
#endif
}

}  // namespace nybble::device

#undef NYBBLE_DETAIL_ANYWHERE
