#include "checkpoint/files/privacy.hpp"

#include "os/folders.hpp"

namespace nybble::checkpoint {

Privacy::Privacy(const fs::path& destination) : above_destination_(ids_up_from(destination.parent_path())) {}

os::Audience Privacy::audience_of(const fs::path& source) const {
  os::Audience audience = os::readers_of(source);
  const fs::path target = os::resolved(source);
  // A link is guarded by its own folders and by those of its target.
  const fs::path own_folder = os::kind_of(source) == os::Kind::kLink ? folder_of(source) : target;
  for (fs::path above : {target, own_folder}) {
    for (; above.has_relative_path(); above = above.parent_path()) {
      if (os::is_folder(above) && !above_destination_.contains(os::id_of(above).value_or(os::FileId{}))) {
        audience &= os::visitors_of(above);
      }
    }
  }
  return audience;
}

fs::path folder_of(const fs::path& path) { return os::resolved(path.parent_path() / "."); }

std::set<os::FileId> ids_up_from(fs::path path) {
  std::set<os::FileId> ids;
  for (;; path = path.parent_path()) {
    if (const auto id = os::id_of(path)) ids.insert(*id);
    if (!path.has_relative_path()) return ids;
  }
}

}  // namespace nybble::checkpoint
