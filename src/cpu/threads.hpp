#pragma once

#include <functional>

#include "backend/backend.hpp"

namespace nybble::cpu {

/// The threads for one job, from the pool that the process shares.
class Team {
 public:
  /// The calling thread alone.
  Team() = default;

  /// `work` is roughly in weights converted. Too little of it is not worth waking other threads.
  Team(const Call& call, int64_t work);

  [[nodiscard]] int size() const { return size_; }

  /// Calls `task(index, worker)` for each index below `count`, with `worker` below `size()`. No result may
  /// depend on which worker gets an index. Tasks must not throw.
  void for_each(int64_t count, const std::function<void(int64_t, int)>& task) const;

 private:
  int size_ = 1;
};

}  // namespace nybble::cpu
