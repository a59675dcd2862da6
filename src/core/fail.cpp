#include "core/fail.hpp"

namespace nybble {

std::string vtext(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

}  // namespace nybble
