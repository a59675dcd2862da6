#pragma once

#include <algorithm>
#include <string>

#include "os/files.hpp"

namespace nybble::os {

/// What follows "#!" in a script's first line, or nothing. Installers write their Python's path there.
inline std::string interpreter_of(const fs::path& script) {
  const File file(script, File::Mode::kRead);
  std::string line(file.version().size, '\0');
  file.read(0, line);
  line.resize(std::min(line.find_first_of("\r\n"), line.size()));
  return line.starts_with("#!") ? line.substr(2) : "";
}

}  // namespace nybble::os
