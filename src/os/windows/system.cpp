#include "os/windows/system.hpp"

namespace nybble::os {
namespace {

constexpr std::wstring_view kLongPrefix = LR"(\\?\)";
constexpr std::wstring_view kServerPrefix = LR"(UNC\)";

/// For a path that has the prefix. Its start is meant to the letter, but a name such as `./a//b` may have
/// been appended to it.
std::wstring without_idle_steps(fs::path path) {
  std::wstring name = path.make_preferred();
  for (const std::wstring_view step : {LR"(\.\)", LR"(\\)"}) {
    for (size_t at = kLongPrefix.size(); (at = name.find(step, at)) != std::wstring::npos;)
      name.erase(at, step.size() - 1);
  }
  return name;
}

}  // namespace

std::wstring long_form(const fs::path& path) {
  if (path.empty()) return {};
  if (path.native().starts_with(kLongPrefix)) return without_idle_steps(path);
  // The prefix turns off Windows' own reading of slashes, dots and the current folder, so that comes first.
  std::wstring full = filled_by(
      [&](wchar_t* buffer, DWORD size) { return GetFullPathNameW(path.c_str(), size, buffer, nullptr); });
  if (full.empty() || full.starts_with(LR"(\\.\)") || full.starts_with(kLongPrefix)) return full;
  if (full.starts_with(LR"(\\)")) full.replace(0, 2, kServerPrefix);
  return full.insert(0, kLongPrefix);
}

fs::path usual_form(std::wstring_view path) {
  if (!path.starts_with(kLongPrefix) && !path.starts_with(LR"(\??\)")) return path;
  const std::wstring rest(path.substr(kLongPrefix.size()));
  if (rest.starts_with(kServerPrefix)) return LR"(\\)" + rest.substr(kServerPrefix.size());
  // A volume without a letter has no other form.
  return rest.find(L':') == 1 ? rest : std::wstring(kLongPrefix) + rest;
}

Handle open_existing(const fs::path& path, DWORD access, DWORD flags) {
  const HANDLE handle =
      CreateFileW(long_form(path).c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                  nullptr, OPEN_EXISTING, flags | FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  return Handle(handle == INVALID_HANDLE_VALUE ? nullptr : handle);
}

void fail_with(DWORD error, const fs::path& file, std::string_view action) {
  // std::system_category would give them in the system's code page, which is seldom UTF-8.
  std::wstring words = filled_by([&](wchar_t* buffer, DWORD size) {
    return FormatMessageW(
        FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK, nullptr,
        error, 0, buffer, size, nullptr);
  });
  words.erase(words.find_last_not_of(L". \r\n") + 1);
  fail_in(file, "cannot {}: {} (error {})", action, to_text(words), error);
}

}  // namespace nybble::os
