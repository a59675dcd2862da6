// Sizes, offsets and numbers are those of ROCm 6's hip_runtime_api.h, and on purpose not taken from src/.

#include "mock_runtime.hpp"

#include <elf.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <span>
#include <string_view>

namespace {

using nybble::mock::kDevices;

nybble::mock::Record record;
std::string error;

struct Function {
  const char* bundle;
  std::string name;
};
std::map<const void*, Function> functions;

struct Dim3 {
  unsigned x, y, z;
};

template <class T>
T read(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

/// clang's bundle is a magic string, a count, then an offset, a size and a name for each ELF file.
const char* code_object(const char* bundle, std::string_view architecture) {
  if (!std::string_view(bundle, 24).starts_with("__CLANG_OFFLOAD_BUNDLE__")) return nullptr;
  const char* entry = bundle + 32;
  for (auto left = read<uint64_t>(bundle + 24); left > 0; --left) {
    const std::string_view name(entry + 24, read<uint64_t>(entry + 16));
    if (name.ends_with(architecture)) return bundle + read<uint64_t>(entry);
    entry = name.end();
  }
  return nullptr;
}

/// The 64 bytes that tell the hardware how to start a kernel.
const char* descriptor_of(const Function& function, std::string_view architecture) {
  const char* elf = code_object(function.bundle, architecture.substr(0, architecture.find(':')));
  if (elf == nullptr) return nullptr;
  const auto header = read<Elf64_Ehdr>(elf);
  const std::span sections(reinterpret_cast<const Elf64_Shdr*>(elf + header.e_shoff), header.e_shnum);
  for (const Elf64_Shdr& table : sections) {
    for (size_t at = 0; table.sh_type == SHT_DYNSYM && at < table.sh_size; at += sizeof(Elf64_Sym)) {
      const auto symbol = read<Elf64_Sym>(elf + table.sh_offset + at);
      if (function.name + ".kd" != elf + sections[table.sh_link].sh_offset + symbol.st_name) continue;
      const Elf64_Shdr& home = sections[symbol.st_shndx];
      return elf + home.sh_offset + (symbol.st_value - home.sh_addr);
    }
  }
  return nullptr;
}

int refuse(const std::string& reason) {
  error = reason;
  return 1;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

nybble::mock::Record& nybble_mock_record() { return record; }

const void* __hipRegisterFatBinary(const char* wrapper) {
  constexpr uint32_t kMagic = 0x48495046;
  return read<uint32_t>(wrapper) == kMagic ? read<const char*>(wrapper + 8) : nullptr;
}

/// Only a name that the devices' code holds counts as registered.
void __hipRegisterFunction(const char* bundle, const void* handle, const char* /*stub*/, const char* name) {
  const Function& function = functions[handle] = {bundle, name};
  bool found = true;
  for (const auto& model : std::span(kDevices).first(3))
    found = found && descriptor_of(function, model.architecture) != nullptr;
  record.registered.push_back(found ? name : "missing " + function.name);
}

void __hipUnregisterFatBinary(const char* bundle) {
  std::erase_if(functions, [&](const auto& function) { return function.second.bundle == bundle; });
}

const char* hipGetErrorString(int /*status*/) { return error.c_str(); }
int hipGetLastError() { return 0; }

int hipGetDeviceCount(int* count) {
  *count = kDevices.size();
  return 0;
}

int hipGetDevicePropertiesR0600(char* properties, int device) {
  std::memset(properties, '?', 1472);
  std::strcpy(properties, kDevices.at(device).name);
  std::strcpy(properties + 1160, kDevices.at(device).architecture);
  return 0;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  const std::map<int, int> values = {{63, 60}, {74, 65536}, {87, kDevices.at(device).wave_size}};
  *value = values.at(attribute);
  return 0;
}

int hipGetDevice(int* device) {
  *device = record.current_device;
  return 0;
}

int hipSetDevice(int device) {
  record.current_device = device;
  return 0;
}

int hipMalloc(void** data, size_t bytes) {
  ++record.live_allocations;
  return posix_memalign(data, 256, bytes);
}

int hipFree(void* data) {
  --record.live_allocations;
  std::free(data);
  return 0;
}

int hipMemsetAsync(void* data, int value, size_t bytes, void* /*stream*/) {
  std::memset(data, value, bytes);
  return 0;
}

int hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* /*stream*/) {
  std::memcpy(to, from, bytes);
  return kind == 4 ? 0 : refuse("a copy with a direction");
}

int hipStreamSynchronize(void* /*stream*/) { return 0; }

int hipLaunchKernel(const void* handle, Dim3 blocks, Dim3 threads, void** arguments, size_t shared_bytes,
                    void* stream) {
  if (!record.refusal.empty()) return refuse(record.refusal);
  if (!functions.contains(handle)) return refuse("an unregistered function");
  const nybble::mock::Model& model = kDevices.at(record.current_device);
  const Function& function = functions[handle];
  const char* descriptor = descriptor_of(function, model.architecture);
  if (descriptor == nullptr) return refuse("no code for the device");
  const bool is_wave32 = (read<uint16_t>(descriptor + 56) >> 10 & 1) != 0;
  if (is_wave32 != (model.wave_size == 32)) return refuse("code for another wave size");
  if (blocks.x == 0 || threads.x == 0 || threads.x > 1024 ||
      blocks.y * blocks.z * threads.y * threads.z != 1 || read<uint32_t>(descriptor) + shared_bytes > 65536) {
    return refuse("an impossible grid");
  }
  // The host's size of the argument is the last of the kernel's template arguments.
  const size_t bytes = std::stoul(function.name.substr(function.name.rfind("Lm") + 2));
  const size_t with_hidden = read<uint32_t>(descriptor + 8);
  if (with_hidden != bytes && with_hidden != (bytes + 7) / 8 * 8 + 256)
    return refuse("another argument size");
  record.launches.push_back({function.name, record.current_device, blocks.x, threads.x, stream,
                             std::string(static_cast<const char*>(arguments[0]), bytes)});
  return 0;
}
}
// NOLINTEND(bugprone-reserved-identifier)
