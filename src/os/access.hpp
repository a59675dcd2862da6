#pragma once

// Who may read a file, so that what is made from it can be kept as private.

#include <cstdint>
#include <optional>

#include "core/paths.hpp"

namespace nybble::os {

/// Who has access besides the owner: everyone, one group, or nobody. Finer rules are rounded down to these.
struct Audience {
  bool everyone = true;
  std::optional<std::uint32_t> group;

  /// Keeps those who are in `other` too.
  Audience& operator&=(const Audience& other) {
    if (everyone) {
      *this = other;
    } else if (!other.everyone && group != other.group) {
      group.reset();
    }
    return *this;
  }
};

/// Who may read this file or list this folder, once they have reached it.
Audience readers_of(const fs::path& path);

/// Who may reach what lies in this folder.
Audience visitors_of(const fs::path& folder);

/// Takes every permission away from those outside `audience`. It grants none.
void restrict_to(const Audience& audience, const fs::path& path);

/// Creates a folder that only its owner can enter, unless something of that name exists.
void create_private_folder(const fs::path& folder);

/// For what was made in a private folder and then moved out. Where files take their permissions from their
/// folder, as on Windows, it now takes those of its new place, except where `restrict_to` has restricted it.
void inherit_access(const fs::path& path);

}  // namespace nybble::os
