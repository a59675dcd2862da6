// Here an access control list is consulted before a file's mode, and is not bounded by it. Its entries can
// keep out those whom the mode lets in, and let in those whom it keeps out.

#include <sys/acl.h>
#include <sys/kauth.h>

#include <memory>
#include <vector>

#include "os/posix/check.hpp"
#include "os/posix/system.hpp"

namespace nybble::os {
namespace {

using AccessList = std::unique_ptr<std::remove_pointer_t<acl_t>, decltype(&acl_free)>;

/// Null if the file has none.
AccessList access_list_of(const fs::path& path) {
  AccessList list(acl_get_file(path.c_str(), ACL_TYPE_EXTENDED), acl_free);
  if (!list && errno != ENOENT && errno != ENOTSUP) check(-1, path, "read its permissions");
  return list;
}

acl_flagset_t flags_of(acl_entry_t entry) {
  acl_flagset_t flags = nullptr;
  acl_get_flagset_np(entry, &flags);
  return flags;
}

/// Those of one kind that apply to the file itself, and not only to what is created inside it.
std::vector<acl_entry_t> entries_in_force(const AccessList& list, acl_tag_t kind) {
  std::vector<acl_entry_t> entries;
  acl_entry_t entry = nullptr;
  for (int index = 0; list && acl_get_entry(list.get(), index, &entry) == 0; ++index) {
    acl_tag_t tag = ACL_UNDEFINED_TAG;
    acl_get_tag_type(entry, &tag);
    if (tag == kind && acl_get_flag_np(flags_of(entry), ACL_ENTRY_ONLY_INHERIT) == 0)
      entries.push_back(entry);
  }
  return entries;
}

}  // namespace

// Most entries that deny are about something else: home folders have one against deleting them.
bool access_list_denies(const fs::path& path, mode_t permission) {
  const acl_permset_mask_t needed =
      KAUTH_ACE_GENERIC_ALL | (permission == S_IROTH ? KAUTH_ACE_GENERIC_READ | KAUTH_VNODE_READ_DATA
                                                     : KAUTH_ACE_GENERIC_EXECUTE | KAUTH_VNODE_SEARCH);
  const AccessList list = access_list_of(path);
  for (acl_entry_t entry : entries_in_force(list, ACL_EXTENDED_DENY)) {
    acl_permset_mask_t denied = 0;
    acl_get_permset_mask_np(entry, &denied);
    if ((denied & needed) != 0) return true;
  }
  return false;
}

bool group_bits_bound_access_list(const fs::path& /*path*/) { return false; }

// The entries stay to be inherited, so that a public file which is made in a private folder, and then moved
// out, has what it would have had if it had been made outside.
void confine_access_list(const fs::path& path) {
  const AccessList list = access_list_of(path);
  const std::vector<acl_entry_t> grants = entries_in_force(list, ACL_EXTENDED_ALLOW);
  for (acl_entry_t entry : grants) acl_add_flag_np(flags_of(entry), ACL_ENTRY_ONLY_INHERIT);
  if (!grants.empty()) {
    check(acl_set_file(path.c_str(), ACL_TYPE_EXTENDED, list.get()), path,
          "make it as private as its source");
  }
}

}  // namespace nybble::os
