#include "os/library.hpp"

#include <dlfcn.h>

namespace nybble::os {

void* load_library(const std::string& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

}  // namespace nybble::os
