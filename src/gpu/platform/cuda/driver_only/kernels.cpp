#include "gpu/platform/cuda/driver_only/kernels.hpp"

#include <cxxabi.h>

#include <map>
#include <mutex>
#include <regex>

#include "core/fail.hpp"
#include "gpu/platform/cuda/driver.hpp"

namespace nybble::gpu {
namespace {

struct LibraryCalls {
  NYBBLE_DRIVER_CALL(load, cuLibraryLoadData);
  NYBBLE_DRIVER_CALL(count_kernels, cuLibraryGetKernelCount);
  NYBBLE_DRIVER_CALL(list_kernels, cuLibraryEnumerateKernels);
  NYBBLE_DRIVER_CALL(name, cuKernelGetName);
  NYBBLE_DRIVER_CALL(parameter, cuKernelGetParamInfo);
  NYBBLE_DRIVER_CALL(function, cuKernelGetFunction);
};

const LibraryCalls& calls() {
  static const LibraryCalls all;
  return all;
}

/// The compilers mangle an anonymous namespace differently, and only some leave out the last members of a
/// template's argument if they are zero. In this form their names agree.
std::string plain_name(const char* mangled) {
  static const std::regex last_zeros(R"((,(\([^()]*\))?(0|false))+\})");
  static const std::regex lone_zero(R"(\{(\([^()]*\))?(0|false)\})");
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  std::string name = demangled ? demangled.get() : mangled;
  std::erase(name, ' ');
  return std::regex_replace(std::regex_replace(name, last_zeros, "}"), lone_zero, "{}");
}

using KernelsByName = std::map<std::string, CUkernel>;

/// For every context. It stays loaded.
KernelsByName load(const void* device_code) {
  CUlibrary library = nullptr;
  calls().load(&library, device_code, nullptr, nullptr, 0, nullptr, nullptr, 0);
  unsigned count = 0;
  calls().count_kernels(&count, library);
  std::vector<CUkernel> kernels(count);
  calls().list_kernels(kernels.data(), count, library);
  KernelsByName by_name;
  for (CUkernel kernel : kernels) {
    const char* name = nullptr;
    calls().name(&name, kernel);
    by_name.emplace(plain_name(name), kernel);
  }
  return by_name;
}

CUkernel find(const NamedKernel& wanted) {
  static std::mutex mutex;
  static std::map<const void*, KernelsByName> loaded;
  const std::scoped_lock lock(mutex);
  if (!loaded.contains(wanted.device_code)) loaded.emplace(wanted.device_code, load(wanted.device_code));

  const std::string type = plain_name(wanted.type.name());
  const KernelsByName& kernels = loaded.at(wanted.device_code);
  const auto kernel = kernels.find(text("voidnybble::gpu::entry<{0}>({0})", type));
  if (kernel == kernels.end()) fail<Error>("this build of nybble lacks the device code of {}", type);
  // Two compilers have laid out the argument.
  size_t offset = 0;
  size_t bytes = 0;
  calls().parameter(kernel->second, 0, &offset, &bytes);
  if (bytes != wanted.bytes)
    fail<Error>("{} has {} bytes on the host, but {} on the GPU", type, wanted.bytes, bytes);
  return kernel->second;
}

}  // namespace

CUfunction function_for(const void* kernel) {
  const auto& named = *static_cast<const NamedKernel*>(kernel);
  if (named.found == nullptr) named.found = find(named);
  CUfunction function = nullptr;
  calls().function(&function, named.found);
  return function;
}

}  // namespace nybble::gpu
