#pragma once

// What every call to Windows needs: its form of a path, a handle that closes, and its words for an error.

#include <windows.h>

#include <memory>

#include "core/paths.hpp"

namespace nybble::os {

struct CloseIt {
  void operator()(HANDLE handle) const { CloseHandle(handle); }
};
using Handle = std::unique_ptr<void, CloseIt>;

struct FreeIt {
  void operator()(void* memory) const { LocalFree(memory); }
};
/// Memory that a call to Windows has allocated for its result.
using Allocated = std::unique_ptr<void, FreeIt>;

/// Absolute, with the prefix `\\?\` that lifts the limit of 260 characters whatever the system's settings.
std::wstring long_form(const fs::path& path);

/// The inverse, for a path that Windows gives with that prefix or with `\??\`.
fs::path usual_form(std::wstring_view path);

/// Opens an existing file or folder, and keeps nobody else from it. Null if that fails.
Handle open_existing(const fs::path& path, DWORD access = 0, DWORD flags = 0);

/// The result of a function that fills a buffer and returns the length, or else the size that it needs. Empty
/// if it fails.
template <class Fill>
std::wstring filled_by(const Fill& fill) {
  std::wstring result(MAX_PATH, L'\0');
  size_t length = 0;
  while ((length = fill(result.data(), static_cast<DWORD>(result.size()))) >= result.size())
    result.resize(2 * length);
  result.resize(length);
  return result;
}

[[noreturn]] void fail_with(DWORD error, const fs::path& file, std::string_view action);

/// Throws with the system's words for the thread's last error, unless the call succeeded.
inline void check(bool succeeded, const fs::path& file, std::string_view action) {
  if (!succeeded) fail_with(GetLastError(), file, action);
}

}  // namespace nybble::os
