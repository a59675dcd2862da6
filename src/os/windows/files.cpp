#include "os/files.hpp"

#include "core/math.hpp"
#include "os/folders.hpp"
#include "os/windows/system.hpp"

namespace nybble::os {
namespace {

/// A count has 32 bits, and network drives refuse far smaller ones.
constexpr size_t kMostBytesAtOnce = size_t{1} << 24;

HANDLE handle_of(const File& file) { return reinterpret_cast<HANDLE>(file.handle()); }

std::uint64_t joined(DWORD high, DWORD low) { return std::uint64_t{high} << 32 | low; }

std::optional<FileVersion> version_from(HANDLE file) {
  BY_HANDLE_FILE_INFORMATION usual{};
  FILE_BASIC_INFO times{};
  if (file == nullptr || !GetFileInformationByHandle(file, &usual) ||
      !GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times)) {
    return {};
  }
  FileId id{usual.dwVolumeSerialNumber, joined(usual.nFileIndexHigh, usual.nFileIndexLow)};
  // FAT has only the short number, and on ReFS only the long one is unique.
  static_assert(sizeof(FileId) == sizeof(FILE_ID_INFO));
  if (FileId wide; GetFileInformationByHandleEx(file, FileIdInfo, &wide, sizeof wide)) id = wide;
  // These wrap around, which does not matter to a comparison.
  const auto nanoseconds = [](LARGE_INTEGER time) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.QuadPart) * 100);
  };
  return FileVersion{id, static_cast<std::int64_t>(joined(usual.nFileSizeHigh, usual.nFileSizeLow)),
                     nanoseconds(times.LastWriteTime), nanoseconds(times.ChangeTime)};
}

HANDLE open_as(const fs::path& path, File::Mode mode) {
  if (mode == File::Mode::kCreate) {
    const HANDLE file = CreateFileW(long_form(path).c_str(), GENERIC_WRITE | FILE_READ_ATTRIBUTES,
                                    FILE_SHARE_READ, nullptr, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr);
    check(file != INVALID_HANDLE_VALUE, path, "create it");
    return file;
  }
  // Only a writer can sync a folder, and not every folder may be written.
  if (mode == File::Mode::kFolder) return open_existing(path, FILE_ADD_FILE).release();
  if (const Kind kind = target_kind_of(path); kind != Kind::kFile && kind != Kind::kAbsent)
    fail_in(path, "it is not a regular file");
  Handle file = open_existing(path, GENERIC_READ);
  check(file != nullptr, path, "open it");
  return file.release();
}

OVERLAPPED place_at(std::int64_t offset) {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return place;
}

}  // namespace

std::optional<FileVersion> version_of(const fs::path& path) {
  return version_from(open_existing(path).get());
}

std::optional<FileId> id_of(const fs::path& path) {
  const auto version = version_from(open_existing(path, 0, FILE_FLAG_OPEN_REPARSE_POINT).get());
  return version ? std::optional(version->id) : std::nullopt;
}

// The root of a drive or of a share counts too, since nothing can be put beside it.
bool is_mount_point(const fs::path& path) {
  if (!is_folder(path)) return false;
  const std::optional<FileVersion> own = version_of(path);
  const std::optional<FileVersion> parent = version_of(path.parent_path());
  return own && (!parent || own->id == parent->id || own->id.device != parent->id.device);
}

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), mode_(mode), handle_(reinterpret_cast<std::intptr_t>(open_as(path_, mode))) {}

File::~File() {
  if (handle_ != 0) CloseHandle(handle_of(*this));
}

FileVersion File::version() const {
  const std::optional<FileVersion> version = version_from(handle_of(*this));
  check(version.has_value(), path_, "read it");
  return *version;
}

void File::read(std::int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    OVERLAPPED place = place_at(offset);
    DWORD count = 0;
    const auto wanted = static_cast<DWORD>(lesser(bytes.size(), kMostBytesAtOnce));
    const bool succeeded = ReadFile(handle_of(*this), bytes.data(), wanted, &count, &place);
    check(succeeded || GetLastError() == ERROR_HANDLE_EOF, path_, "read it");
    if (count == 0) fail_in(path_, "it changed while it was being read; try again once nothing writes to it");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::write(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    OVERLAPPED place = place_at(offset);
    DWORD count = 0;
    const auto wanted = static_cast<DWORD>(lesser(bytes.size(), kMostBytesAtOnce));
    check(WriteFile(handle_of(*this), bytes.data(), wanted, &count, &place), path_, "write it");
    bytes.remove_prefix(count);
    offset += count;
  }
}

void File::reserve(std::int64_t size) const {
  FILE_ALLOCATION_INFO wanted{};
  wanted.AllocationSize.QuadPart = size;
  if (SetFileInformationByHandle(handle_of(*this), FileAllocationInfo, &wanted, sizeof wanted)) return;
  if (const DWORD error = GetLastError(); error == ERROR_DISK_FULL || error == ERROR_FILE_TOO_LARGE)
    fail_with(error, path_, text("reserve {} bytes", size));
}

void File::sync() const {
  check(FlushFileBuffers(handle_of(*this)) || mode_ == Mode::kFolder, path_, "write it");
}

bool swap_folders(const fs::path& /*first*/, const fs::path& /*second*/) { return false; }

}  // namespace nybble::os
