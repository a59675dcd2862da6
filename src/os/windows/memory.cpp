#include "os/memory.hpp"

#include "os/files.hpp"
#include "os/windows/system.hpp"

namespace nybble::os {

Mapping::Mapping(const File& file, size_t size, Mode mode) : size_(size) {
  if (size == 0) return;
  const Handle section(
      CreateFileMappingW(reinterpret_cast<HANDLE>(file.handle()), nullptr, PAGE_READONLY, 0, 0, nullptr));
  const DWORD access = mode == Mode::kRead ? FILE_MAP_READ : FILE_MAP_COPY;
  if (section) data_ = static_cast<char*>(MapViewOfFile(section.get(), access, 0, 0, size));
  check(data_ != nullptr, file.path(), "map it");
}

Mapping::~Mapping() {
  if (size_ > 0) UnmapViewOfFile(data_);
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
