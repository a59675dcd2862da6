#pragma once

// What the code in this folder needs beyond POSIX. linux/ and macos/ each define it, along with the portable
// headers' functions in which they have nothing in common. Those that return an int do so as system calls do.

#include <sys/stat.h>

#include <cstdint>

#include "core/paths.hpp"

namespace nybble::os {

timespec time_written(const struct stat& status);
timespec time_changed(const struct stat& status);

/// Whether `path` is a mount point that its device's number may not give away.
bool is_marked_as_mount(const fs::path& path);

/// Claims disk space for an empty file. It succeeds where the file system cannot do that.
int allocate(int descriptor, std::int64_t size);

/// Returns once what was written has left the drive's cache too.
int flush_to_disk(int descriptor);

/// The `si_code` of the SIGBUS that comes of touching a mapped page which cannot be read.
extern const int kUnreadablePage;

char** environment();

/// Whether the file's access control list keeps out some whom its mode lets in. `permission` is S_IROTH to
/// read or list, or S_IXOTH to pass through.
bool access_list_denies(const fs::path& path, mode_t permission);

/// Whether the group's bits of the file's mode are only a bound on what its list grants to anyone.
bool group_bits_bound_access_list(const fs::path& path);

/// Leaves the file's list granting nothing beyond its mode.
void confine_access_list(const fs::path& path);

}  // namespace nybble::os
