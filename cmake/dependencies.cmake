# Each dependency comes from the system, or else from a pinned download.
include(FetchContent)

macro(nybble_require package repository tag)
  FetchContent_Declare(${package}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
    FIND_PACKAGE_ARGS ${ARGN} GLOBAL)
  FetchContent_MakeAvailable(${package})
endmacro()

# Only {fmt}'s headers are used, so a bare folder of them will do.
find_path(NYBBLE_FMT_HEADERS fmt/format.h)
if(NYBBLE_FMT_HEADERS)
  add_library(fmt::fmt-header-only INTERFACE IMPORTED GLOBAL)
  target_include_directories(fmt::fmt-header-only INTERFACE "${NYBBLE_FMT_HEADERS}")
  target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
else()
  set(FMT_INSTALL OFF)
  nybble_require(fmt fmtlib/fmt 11.1.4 9)
endif()
nybble_require(nlohmann_json nlohmann/json v3.12.0 3.10)
nybble_require(CLI11 CLIUtils/CLI11 v2.5.0 2.1)
