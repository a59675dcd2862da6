#pragma once

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// A place in a ring of buffers, and the parity of the lap.
struct Ring {
  int index = 0;
  uint32_t parity = 0;

  NYBBLE_DEVICE void advance(int size) {
    parity ^= ++index == size ? 1 : 0;
    index = index == size ? 0 : index;
  }
};

}  // namespace nybble::gpu
