#pragma once

#include <cuda.h>

#include <string>
#include <vector>

namespace mock {

struct Launch {
  std::string kernel;
  CUstream stream;
  bool overlaps;
};

std::vector<Launch>& launches();
int live_allocations();
int pushed_contexts();
void offer_pools(bool offered);

}  // namespace mock
