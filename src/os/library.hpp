#pragma once

// Shared libraries that are loaded at run time, such as a GPU's runtime.

#include <string>
#include <string_view>

namespace nybble::os {

/// The path of a library in this process whose file name starts with `prefix`, or an empty string.
std::string find_loaded_library(std::string_view prefix);

/// A handle, or null if the library does not load. It stays loaded.
void* load_library(const std::string& name);

/// Null if the library has no such symbol.
void* find_symbol(void* library, const char* name);

}  // namespace nybble::os
