#include "os/folders.hpp"

#include <array>
#include <cctype>
#include <cstring>

#include "os/glob.hpp"
#include "os/windows/system.hpp"

// It needs windows.h before it.
#include <winioctl.h>

namespace nybble::os {
namespace {

constexpr DWORD kSecondsForAFile = 2;
/// A folder may hold a whole new model, which takes long to scan and longer to make again.
constexpr DWORD kSecondsForAFolder = 60;

Kind kind_from(const fs::path& path, DWORD flags) {
  const Handle file = open_existing(path, FILE_READ_ATTRIBUTES, flags);
  if (!file) return Kind::kAbsent;
  FILE_ATTRIBUTE_TAG_INFO facts{};
  BY_HANDLE_FILE_INFORMATION usual{};
  if (GetFileType(file.get()) != FILE_TYPE_DISK || !GetFileInformationByHandle(file.get(), &usual))
    return Kind::kOther;
  // Other reparse points, such as OneDrive's, are ordinary files to a reader.
  if ((usual.dwFileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) != 0 &&
      GetFileInformationByHandleEx(file.get(), FileAttributeTagInfo, &facts, sizeof facts) &&
      IsReparseTagNameSurrogate(facts.ReparseTag)) {
    return Kind::kLink;
  }
  return (usual.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0 ? Kind::kFolder : Kind::kFile;
}

/// Virus scanners and indexers open new files for a moment, which blocks moving or removing them and the
/// folders above them. Returns the last error, or zero.
template <class Attempt>
DWORD patiently(DWORD seconds, const Attempt& attempt) {
  constexpr DWORD kPauseMs = 50;
  for (DWORD waited_ms = 0;; waited_ms += kPauseMs) {
    const DWORD error = attempt() ? ERROR_SUCCESS : GetLastError();
    const bool may_pass =
        error == ERROR_SHARING_VIOLATION || error == ERROR_ACCESS_DENIED || error == ERROR_DIR_NOT_EMPTY;
    if (!may_pass || waited_ms >= 1000 * seconds) return error;
    Sleep(kPauseMs);
  }
}

}  // namespace

Kind kind_of(const fs::path& path) { return kind_from(path, FILE_FLAG_OPEN_REPARSE_POINT); }

Kind target_kind_of(const fs::path& path) { return kind_from(path, 0); }

bool is_valid_name(const fs::path& name) {
  if (name == ".") return true;
  std::string letters = to_text(name);
  const auto is_forbidden = [](unsigned char each) { return each < ' ' || std::strchr(R"(<>:"|?*)", each); };
  // Windows drops a last dot or space, so such a name stands for another.
  if (std::ranges::any_of(letters, is_forbidden) || letters.ends_with('.') || letters.ends_with(' '))
    return false;
  // These are devices in every folder, in any case and with any extension.
  letters.resize(std::min(letters.find('.'), letters.size()));
  letters.erase(letters.find_last_not_of(' ') + 1);
  std::ranges::transform(letters, letters.begin(), [](unsigned char each) { return std::toupper(each); });
  constexpr std::array kDevices = {"CON",
                                   "CONIN$",
                                   "CONOUT$",
                                   "PRN",
                                   "AUX",
                                   "NUL",
                                   "COM[1-9]",
                                   "LPT[1-9]",
                                   "COM\xC2[\xB9\xB2\xB3]",
                                   "LPT\xC2[\xB9\xB2\xB3]"};
  return std::ranges::none_of(kDevices, [&](const char* device) { return matches_glob(device, letters); });
}

std::set<fs::path> entries_of(const fs::path& folder) {
  std::wstring pattern = long_form(folder);
  pattern += pattern.ends_with(L'\\') ? L"*" : L"\\*";
  std::set<fs::path> names;
  WIN32_FIND_DATAW entry{};
  const HANDLE search = FindFirstFileW(pattern.c_str(), &entry);
  bool has_entry = search != INVALID_HANDLE_VALUE;
  for (; has_entry; has_entry = FindNextFileW(search, &entry)) names.emplace(entry.cFileName);
  const DWORD error = GetLastError();
  if (search != INVALID_HANDLE_VALUE) FindClose(search);
  if (error != ERROR_NO_MORE_FILES && error != ERROR_FILE_NOT_FOUND) fail_with(error, folder, "list it");
  names.erase(".");
  names.erase("..");
  return names;
}

fs::path resolved(const fs::path& path) {
  fs::path full = usual_form(long_form(path));
  if (!full.has_filename()) full = full.parent_path();
  // A device is left unopened.
  const Handle file = is_valid_name(full.filename()) ? open_existing(full) : Handle();
  const std::wstring final_path = filled_by(
      [&](wchar_t* buffer, DWORD size) { return GetFinalPathNameByHandleW(file.get(), buffer, size, 0); });
  if (!final_path.empty()) return usual_form(final_path);
  // Its end is absent, or its drive cannot say, as some disks in memory cannot.
  const bool has_folder = full.has_relative_path() && full.parent_path().has_relative_path();
  return has_folder ? resolved(full.parent_path()) / full.filename() : full;
}

fs::path link_target(const fs::path& link) {
  // The start of REPARSE_DATA_BUFFER, which only the headers for drivers declare.
  struct {
    DWORD tag;
    WORD size, reserved, target_offset, target_bytes, shown_offset, shown_bytes;
    std::array<wchar_t, MAXIMUM_REPARSE_DATA_BUFFER_SIZE / sizeof(wchar_t)> rest;
  } data{};
  const Handle file = open_existing(link, 0, FILE_FLAG_OPEN_REPARSE_POINT);
  DWORD bytes = 0;
  if (!DeviceIoControl(file.get(), FSCTL_GET_REPARSE_POINT, nullptr, 0, &data,
                       MAXIMUM_REPARSE_DATA_BUFFER_SIZE, &bytes, nullptr) ||
      (data.tag != IO_REPARSE_TAG_SYMLINK && data.tag != IO_REPARSE_TAG_MOUNT_POINT)) {
    return {};
  }
  const size_t flag_bytes = data.tag == IO_REPARSE_TAG_SYMLINK ? sizeof(DWORD) : 0;
  const std::wstring_view names(data.rest.data(), data.rest.size());
  return usual_form(
      names.substr((flag_bytes + data.target_offset) / sizeof(wchar_t), data.target_bytes / sizeof(wchar_t)));
}

fs::path current_folder() { return resolved("."); }

void create_folders(const fs::path& folder) {
  if (folder.empty() || is_folder(folder)) return;
  if (folder.has_relative_path()) create_folders(folder.parent_path());
  if (CreateDirectoryW(long_form(folder).c_str(), nullptr)) return;
  if (const DWORD error = GetLastError(); !is_folder(folder)) fail_with(error, folder, "create it");
}

void rename(const fs::path& from, const fs::path& to) {
  const std::wstring old_name = long_form(from);
  const std::wstring new_name = long_form(to);
  const DWORD seconds = is_folder(from) ? kSecondsForAFolder : kSecondsForAFile;
  const DWORD error = patiently(
      seconds, [&] { return MoveFileExW(old_name.c_str(), new_name.c_str(), MOVEFILE_WRITE_THROUGH); });
  if (error != ERROR_SUCCESS) fail_with(error, from, text("move it to {:?}", to_text(to)));
}

// RemoveDirectoryW alone would also remove a link to a full folder.
bool remove_empty_folder(const fs::path& folder) {
  return kind_of(folder) == Kind::kFolder && RemoveDirectoryW(long_form(folder).c_str());
}

bool replace_empty_folder(const fs::path& from, const fs::path& to) {
  if (!remove_empty_folder(to)) return false;
  os::rename(from, to);
  return true;
}

void remove_all(const fs::path& path) {
  const Kind kind = kind_of(path);
  if (kind == Kind::kAbsent) return;
  if (kind == Kind::kFolder) {
    for (const fs::path& name : entries_of(path)) os::remove_all(path / name);
  }
  const std::wstring name = long_form(path);
  const DWORD attributes = GetFileAttributesW(name.c_str());
  if ((attributes & FILE_ATTRIBUTE_READONLY) != 0) SetFileAttributesW(name.c_str(), FILE_ATTRIBUTE_NORMAL);
  const auto remove = (attributes & FILE_ATTRIBUTE_DIRECTORY) != 0 ? RemoveDirectoryW : DeleteFileW;
  if (const DWORD error = patiently(kSecondsForAFile, [&] { return remove(name.c_str()); }))
    fail_with(error, path, "remove it");
}

// Holding the folder itself would block moves into it. The lock is a file beside it that nobody may share,
// and that Windows deletes when the process ends in any way.
FolderLock::FolderLock(const fs::path& folder) {
  if (kind_of(folder) != Kind::kFolder) fail_in(folder, "cannot open it: it is not a plain folder");
  const std::wstring name = long_form(folder) + L".lock";
  const HANDLE file = CreateFileW(name.c_str(), GENERIC_WRITE, 0, nullptr, OPEN_ALWAYS,
                                  FILE_ATTRIBUTE_HIDDEN | FILE_FLAG_DELETE_ON_CLOSE, nullptr);
  check(file != INVALID_HANDLE_VALUE || GetLastError() == ERROR_SHARING_VIOLATION, folder, "lock it");
  if (file != INVALID_HANDLE_VALUE) handle_ = reinterpret_cast<std::intptr_t>(file);
}

FolderLock::~FolderLock() {
  if (handle_) CloseHandle(reinterpret_cast<HANDLE>(*handle_));
}

}  // namespace nybble::os
