#include "os/access.hpp"

#include <sys/stat.h>

#include "os/posix/check.hpp"
#include "os/posix/system.hpp"

namespace nybble::os {
namespace {

struct stat status_of(const fs::path& path) {
  struct stat status{};
  check(stat(path.c_str(), &status), path, "read its permissions");
  return status;
}

Audience audience_of(const fs::path& path, mode_t group_bit, mode_t others_bit) {
  const struct stat status = status_of(path);
  if ((status.st_mode & group_bit) == 0 || access_list_denies(path, others_bit)) return {.everyone = false};
  if ((status.st_mode & others_bit) != 0) return {};
  if (group_bits_bound_access_list(path)) return {.everyone = false};
  return {.everyone = false, .group = status.st_gid};
}

}  // namespace

Audience readers_of(const fs::path& path) { return audience_of(path, S_IRGRP, S_IROTH); }

Audience visitors_of(const fs::path& folder) { return audience_of(folder, S_IXGRP, S_IXOTH); }

void restrict_to(const Audience& audience, const fs::path& path) {
  if (audience.everyone) return;
  const struct stat status = status_of(path);
  confine_access_list(path);
  const bool keeps_group = audience.group == status.st_gid && !group_bits_bound_access_list(path);
  const mode_t denied = keeps_group ? S_IRWXO : S_IRWXG | S_IRWXO;
  if ((status.st_mode & denied) == 0) return;
  check(chmod(path.c_str(), status.st_mode & ALLPERMS & ~denied), path, "make it as private as its source");
}

void create_private_folder(const fs::path& folder) {
  if (mkdir(folder.c_str(), S_IRWXU) < 0 && errno != EEXIST) check(-1, folder, "create it");
}

void inherit_access(const fs::path& /*path*/) {}

}  // namespace nybble::os
