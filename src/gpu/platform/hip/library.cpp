#include "gpu/platform/hip/library.hpp"

#include <cstdlib>
#include <list>

#include "core/fail.hpp"
#include "os/library.hpp"

namespace nybble::gpu {
namespace {

/// One file's code for every target.
struct Binary {
  struct Function {
    const void* handle;
    const char* name;
  };

  const void* code;
  std::vector<Function> functions;
  void* registration = nullptr;
};

/// Filled while the library loads, by the functions at the end of this file.
std::list<Binary>& binaries() {
  static std::list<Binary> all;
  return all;
}

/// Two runtimes in one process share neither memory nor streams, so a loaded one, such as PyTorch's, wins.
void* open_runtime() {
  const std::string loaded = os::find_loaded_library("libamdhip64");
  const std::vector<std::string> names =
      loaded.empty()
          ? std::vector<std::string>{"libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"}
          : std::vector{loaded};
  for (const std::string& name : names) {
    if (void* runtime = os::load_library(name)) return runtime;
  }
  fail<Error>(
      "no HIP runtime loads (tried {}); install ROCm 6 or later, or add its folder to LD_LIBRARY_PATH",
      fmt::join(names, ", "));
}

/// Converts to a pointer to any function.
struct Symbol {
  void* address;

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address);
  }
};

HipLibrary load() {
  void* runtime = open_runtime();
  const auto find = [&](const char* name) {
    const Symbol symbol{os::find_symbol(runtime, name)};
    if (symbol.address == nullptr) fail<Error>("the HIP runtime has no {}; use ROCm 6 or later", name);
    return symbol;
  };
  const HipLibrary library{.get_error_string = find("hipGetErrorString"),
                           .get_last_error = find("hipGetLastError"),
                           .get_device_count = find("hipGetDeviceCount"),
                           .get_device_properties = find("hipGetDevicePropertiesR0600"),
                           .device_get_attribute = find("hipDeviceGetAttribute"),
                           .get_device = find("hipGetDevice"),
                           .set_device = find("hipSetDevice"),
                           .allocate = find("hipMalloc"),
                           .free = find("hipFree"),
                           .memset_async = find("hipMemsetAsync"),
                           .memcpy_async = find("hipMemcpyAsync"),
                           .stream_synchronize = find("hipStreamSynchronize"),
                           .launch_kernel = find("hipLaunchKernel")};

  void* (*register_binary)(const void*) = find("__hipRegisterFatBinary");
  void (*register_function)(void*, const void*, const char*, const char*, int, void*, void*, void*, void*,
                            void*) = find("__hipRegisterFunction");
  static void (*unregister_binary)(void*) = find("__hipUnregisterFatBinary");
  for (Binary& binary : binaries()) {
    binary.registration = register_binary(binary.code);
    for (const auto [handle, name] : binary.functions)
      register_function(binary.registration, handle, name, name, -1, nullptr, nullptr, nullptr, nullptr,
                        nullptr);
  }
  // Only now, so that it runs before the runtime's own destructors.
  std::atexit([] {
    for (const Binary& binary : binaries()) unregister_binary(binary.registration);
  });
  return library;
}

}  // namespace

const HipLibrary& hip_library() {
  static const HipLibrary library = load();
  return library;
}

// clang makes each HIP file call the runtime as it loads. These hidden functions take those calls instead,
// and load() repeats them.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void* __hipRegisterFatBinary(const void* code) { return &binaries().emplace_back(Binary{code}); }

void __hipRegisterFunction(void* binary, const void* handle, const char* name) {
  static_cast<Binary*>(binary)->functions.push_back({handle, name});
}

void __hipUnregisterFatBinary() {}

// For the stubs behind <<<...>>>, which nybble never calls.
int __hipPopCallConfiguration() { return 1; }
int hipLaunchKernel() { return 1; }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace nybble::gpu
