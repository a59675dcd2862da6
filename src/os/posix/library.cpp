#include "os/library.hpp"

#include <dlfcn.h>
#include <link.h>

namespace nybble::os {

std::string find_loaded_library(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    std::string found;
  } search{prefix};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* state) {
        Search& wanted = *static_cast<Search*>(state);
        const std::string_view path = object->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with(wanted.prefix)) return 0;
        wanted.found = path;
        return 1;
      },
      &search);
  return search.found;
}

void* load_library(const std::string& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

}  // namespace nybble::os
