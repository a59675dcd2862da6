// Windows grants access by lists. A new file inherits its list from its folder, and keeps it when it moves. A
// private folder does not guard a public file inside it, so only the file's own list counts.

#include "os/access.hpp"

#include <array>
#include <vector>

#include "os/windows/system.hpp"

// These need windows.h before them.
#include <aclapi.h>
#include <sddl.h>

namespace nybble::os {
namespace {

/// False on FAT and exFAT, where every file is open to all.
bool keeps_lists(HANDLE file) {
  DWORD features = 0;
  return !GetVolumeInformationByHandleW(file, nullptr, 0, nullptr, nullptr, &features, nullptr, 0) ||
         (features & FILE_PERSISTENT_ACLS) != 0;
}

struct AccessList {
  Allocated memory;
  /// Entries that allow and that deny have one layout. Nothing if there is no list, which lets everyone in.
  std::optional<std::vector<ACCESS_ALLOWED_ACE*>> entries;
};

AccessList list_of(const fs::path& path) {
  const Handle file = open_existing(path, READ_CONTROL);
  check(file != nullptr, path, "read its permissions");
  ACL* list = nullptr;
  void* memory = nullptr;
  const DWORD error = GetSecurityInfo(file.get(), SE_FILE_OBJECT, DACL_SECURITY_INFORMATION, nullptr, nullptr,
                                      &list, nullptr, &memory);
  if (error != ERROR_SUCCESS && keeps_lists(file.get())) fail_with(error, path, "read its permissions");
  AccessList result{Allocated(memory)};
  if (list == nullptr) return result;
  result.entries.emplace();
  void* entry = nullptr;
  for (DWORD index = 0; GetAce(list, index, &entry); ++index)
    result.entries->push_back(static_cast<ACCESS_ALLOWED_ACE*>(entry));
  return result;
}

bool means_every_user(PSID who) {
  return std::ranges::any_of(std::array{WinWorldSid, WinAuthenticatedUserSid, WinBuiltinUsersSid},
                             [&](WELL_KNOWN_SID_TYPE group) { return IsWellKnownSid(who, group); });
}

/// Access for this user, the system and its administrators, as in a user's own profile.
Allocated private_descriptor(const fs::path& path) {
  struct {
    TOKEN_USER token;
    std::array<char, SECURITY_MAX_SID_SIZE> room;
  } user{};
  HANDLE token = nullptr;
  check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token), path, "make it private");
  const Handle token_owner(token);
  DWORD bytes = 0;
  char* name = nullptr;
  check(GetTokenInformation(token, TokenUser, &user, sizeof user, &bytes) &&
            ConvertSidToStringSidA(user.token.User.Sid, &name),
        path, "make it private");
  const Allocated name_owner(name);
  // P: inherits nothing. ARAI: what others inherit from it is marked so. A;OICI;FA: allows all, and passes
  // that on. OW is the file's owner, which is how a file server knows this user.
  const std::string rules =
      text("D:PARAI(A;OICI;FA;;;{})(A;OICI;FA;;;OW)(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)", name);
  void* descriptor = nullptr;
  check(ConvertStringSecurityDescriptorToSecurityDescriptorA(rules.c_str(), SDDL_REVISION_1, &descriptor,
                                                             nullptr),
        path, "make it private");
  return Allocated(descriptor);
}

}  // namespace

Audience readers_of(const fs::path& path) {
  const AccessList list = list_of(path);
  if (!list.entries) return {};
  bool is_public = false;
  for (ACCESS_ALLOWED_ACE* entry : *list.entries) {
    const bool is_about_reading = (entry->Mask & (FILE_READ_DATA | GENERIC_READ | GENERIC_ALL)) != 0;
    if (!is_about_reading || (entry->Header.AceFlags & INHERIT_ONLY_ACE) != 0) continue;
    if (entry->Header.AceType != ACCESS_ALLOWED_ACE_TYPE) return {.everyone = false};
    is_public = is_public || means_every_user(&entry->SidStart);
  }
  return {.everyone = is_public};
}

Audience visitors_of(const fs::path& /*folder*/) { return {}; }

void restrict_to(const Audience& audience, const fs::path& path) {
  if (audience.everyone) return;
  const Allocated descriptor = private_descriptor(path);
  // SetNamedSecurityInfoW would also rewrite the lists inside a folder, where an old model may be waiting.
  if (SetFileSecurityW(long_form(path).c_str(), DACL_SECURITY_INFORMATION, descriptor.get())) return;
  if (const DWORD error = GetLastError(); keeps_lists(open_existing(path).get()))
    fail_with(error, path, "make it as private as its source");
}

void create_private_folder(const fs::path& folder) {
  const Allocated descriptor = private_descriptor(folder);
  SECURITY_ATTRIBUTES attributes{sizeof attributes, descriptor.get(), FALSE};
  const std::wstring name = long_form(folder);
  check(CreateDirectoryW(name.c_str(), &attributes) || GetLastError() == ERROR_ALREADY_EXISTS, folder,
        "create it");
}

void inherit_access(const fs::path& path) {
  const AccessList list = list_of(path);
  const auto is_inherited = [](auto* entry) { return (entry->Header.AceFlags & INHERITED_ACE) != 0; };
  if (!list.entries || !std::ranges::all_of(*list.entries, is_inherited)) return;
  // A folder that passes nothing on would leave the file with an empty list, which keeps even its maker out.
  const AccessList above = list_of(path.parent_path());
  const auto is_passed_on = [](auto* entry) { return (entry->Header.AceFlags & OBJECT_INHERIT_ACE) != 0; };
  if (!above.entries || std::ranges::none_of(*above.entries, is_passed_on)) return;
  ACL none_of_its_own{};
  InitializeAcl(&none_of_its_own, sizeof none_of_its_own, ACL_REVISION);
  // What lies in a folder follows. If this fails, the file is whole and merely stays private.
  SetNamedSecurityInfoW(long_form(path).data(), SE_FILE_OBJECT,
                        DACL_SECURITY_INFORMATION | UNPROTECTED_DACL_SECURITY_INFORMATION, nullptr, nullptr,
                        &none_of_its_own, nullptr);
}

}  // namespace nybble::os
