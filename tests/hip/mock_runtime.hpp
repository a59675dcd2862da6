#pragma once

// A stand-in for the HIP runtime. It keeps memory on the host, and checks and records launches without
// running them.

#include <array>
#include <string>
#include <vector>

namespace nybble::mock {

struct Model {
  const char* name;
  const char* architecture;
  int wave_size;
};

inline constexpr std::array<Model, 4> kDevices = {{{"Mock Instinct", "gfx942:sramecc+:xnack-", 64},
                                                   {"Mock Radeon 7", "gfx1100", 32},
                                                   {"Mock Radeon 6", "gfx1030", 32},
                                                   {"Mock Future", "gfx1999", 32}}};

struct Launch {
  std::string kernel;
  int device;
  unsigned blocks;
  unsigned threads;
  void* stream;
  std::string arguments;  ///< Their bytes.
};

struct Record {
  int current_device = 0;
  int live_allocations = 0;
  std::vector<std::string> registered;
  std::vector<Launch> launches;
  std::string refusal;  ///< If set, launches fail with it.
};

}  // namespace nybble::mock

extern "C" nybble::mock::Record& nybble_mock_record();
