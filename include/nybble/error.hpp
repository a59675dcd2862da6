#pragma once

#include <stdexcept>

#ifndef _WIN32
#define NYBBLE_API __attribute__((visibility("default")))
#elif defined(NYBBLE_BUILDING)
#define NYBBLE_API __declspec(dllexport)
#else
#define NYBBLE_API
#endif

namespace nybble {

/// Base of every exception that nybble throws. Thrown as itself when a device or a file fails.
class NYBBLE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument. The message names it, its value and the remedy.
class NYBBLE_API ArgumentError : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// The kernel that a call's overrides name cannot take its problem. Not a stable interface.
class NYBBLE_API KernelDeclined : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

}  // namespace detail
}  // namespace nybble
