#pragma once

// What a new model may replace in its destination: the files of the model that is there, and nothing else.
// Destinations are absolute and free of links. Files are compared by identity, so links and mounts count.

#include "checkpoint/files/folder.hpp"

namespace nybble::checkpoint {

/// Throws if `folder` is the source, lies inside it, or holds any of the files that were read from it.
void check_apart(const fs::path& folder, const ModelFiles& source);

struct Replacement {
  std::set<fs::path> replaced;  ///< Files, relative to the destination.
  std::vector<fs::path> kept;   ///< Everything else in it.
};

/// For putting the files of the folder `incoming` into `destination`, which is not empty. Throws if that
/// would lose a file, change the source, or leave something that a loader would mix with the new model.
Replacement plan_replacement(const fs::path& destination, const fs::path& incoming, const ModelFiles& source);

}  // namespace nybble::checkpoint
