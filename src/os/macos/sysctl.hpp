#pragma once

#include <sys/sysctl.h>

namespace nybble::os {

/// An integer that the kernel publishes, or 0 if it has none of that name. Each call is a system call.
inline int system_value(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace nybble::os
