#pragma once

#include <sys/mman.h>

#include "core/math.hpp"

namespace nybble::cpu {

/// Asks for huge pages under large memory that is about to be written, whoever allocated it. Small pages
/// cost a fault each when first written and a page walk each when streamed.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const size_t first = round_up(address, kHugePage);
  const size_t end = (address + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace nybble::cpu
