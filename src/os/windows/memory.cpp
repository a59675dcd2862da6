#include "os/memory.hpp"

#include "os/files.hpp"
#include "os/windows/system.hpp"

namespace nybble::os {

Mapping::Mapping(const File& file, size_t size) : size_(size) {
  if (size == 0) return;
  const Handle section(
      CreateFileMappingW(reinterpret_cast<HANDLE>(file.handle()), nullptr, PAGE_READONLY, 0, 0, nullptr));
  if (section) data_ = static_cast<char*>(MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, size));
  check(data_ != nullptr, file.path(), "map it");
}

Mapping::~Mapping() {
  if (size_ > 0) UnmapViewOfFile(data_);
}

bool Mapping::allow_writes() const {
  DWORD earlier = 0;
  return size_ == 0 || VirtualProtect(data_, size_, PAGE_WRITECOPY, &earlier);
}

// Unlocking pages that are not locked reports an error, and takes them out of the working set.
void Mapping::release(std::string_view part) const {
  VirtualUnlock(const_cast<char*>(part.data()), part.size());
}

MappingGuard::MappingGuard() = default;

MappingGuard::~MappingGuard() = default;

bool has_lost_mapping() { return false; }

// Windows has large pages only for privileged users, and only when memory is allocated.
void prefer_huge_pages(void* /*data*/, size_t /*bytes*/) {}

}  // namespace nybble::os
