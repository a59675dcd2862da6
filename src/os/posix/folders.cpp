#include "os/folders.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>

#include "os/posix/check.hpp"

namespace nybble::os {
namespace {

void check(const std::error_code& error, const fs::path& path, std::string_view action) {
  if (error) fail_in(path, "cannot {}: {}", action, error.message());
}

Kind kind_from(fs::file_status status) {
  if (!fs::exists(status)) return Kind::kAbsent;
  if (fs::is_regular_file(status)) return Kind::kFile;
  if (fs::is_directory(status)) return Kind::kFolder;
  return fs::is_symlink(status) ? Kind::kLink : Kind::kOther;
}

}  // namespace

Kind kind_of(const fs::path& path) {
  std::error_code ignored;
  return kind_from(fs::symlink_status(path, ignored));
}

Kind target_kind_of(const fs::path& path) {
  std::error_code ignored;
  return kind_from(fs::status(path, ignored));
}

bool is_valid_name(const fs::path& name) { return name.native().find('\0') == std::string::npos; }

std::set<fs::path> entries_of(const fs::path& folder) {
  std::set<fs::path> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error))
    names.insert(entry.path().filename());
  check(error, folder, "list it");
  return names;
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path full = fs::weakly_canonical(fs::absolute(path), error);
  check(error, path, "follow it");
  return full.has_filename() ? full : full.parent_path();
}

fs::path link_target(const fs::path& link) {
  std::error_code ignored;
  return fs::read_symlink(link, ignored);
}

fs::path current_folder() {
  std::error_code ignored;
  return fs::current_path(ignored);
}

void create_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  check(error, folder, "create it");
}

void rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  check(error, from, text("move it to {:?}", to_text(to)));
}

bool remove_empty_folder(const fs::path& folder) { return rmdir(folder.c_str()) == 0; }

bool replace_empty_folder(const fs::path& from, const fs::path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0;
}

void remove_all(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  check(error, path, "remove it");
}

FolderLock::FolderLock(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  check(descriptor, folder, "open it");
  // A file system without locks is no reason to refuse the work.
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
    handle_ = descriptor;
  } else {
    close(descriptor);
  }
}

FolderLock::~FolderLock() {
  if (handle_) close(static_cast<int>(*handle_));
}

}  // namespace nybble::os
