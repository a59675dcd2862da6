#include "os/library.hpp"

#include <vector>

#include "os/windows/system.hpp"

// It needs windows.h before it.
#include <psapi.h>

namespace nybble::os {

std::string find_loaded_library(std::string_view prefix) {
  std::vector<HMODULE> modules;
  DWORD bytes = 0;
  do {
    modules.resize(bytes / sizeof(HMODULE));
    if (!K32EnumProcessModules(GetCurrentProcess(), modules.data(), bytes, &bytes)) return {};
  } while (bytes > modules.size() * sizeof(HMODULE));
  modules.resize(bytes / sizeof(HMODULE));
  for (const HMODULE module : modules) {
    const fs::path file =
        filled_by([&](wchar_t* buffer, DWORD size) { return GetModuleFileNameW(module, buffer, size); });
    if (to_text(file.filename()).starts_with(prefix)) return to_text(file);
  }
  return {};
}

// A bare name, such as nvcuda.dll, is sought beside the program and in the system's folder. The current
// folder is left out, since it may be a model that someone else made.
void* load_library(const std::string& name) {
  return LoadLibraryExW(to_path(name).make_preferred().c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace nybble::os
