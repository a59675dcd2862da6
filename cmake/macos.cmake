# A toolchain file: builds for macOS on Arm from Debian, after `scripts/setup macos`. A Mac does not need it.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_VERSION 23)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "")
get_filename_component(CMAKE_OSX_SYSROOT "${CMAKE_CURRENT_LIST_DIR}/../.macos-sdk" ABSOLUTE CACHE)
set(Python_INCLUDE_DIR "${CMAKE_OSX_SYSROOT}/usr/include/python3.12" CACHE PATH "")

set(CMAKE_C_COMPILER clang-22)
set(CMAKE_CXX_COMPILER clang++-22)
set(CMAKE_C_COMPILER_TARGET arm64-apple-macos14)
set(CMAKE_CXX_COMPILER_TARGET arm64-apple-macos14)
set(CMAKE_INSTALL_NAME_TOOL llvm-install-name-tool-22)
set(CMAKE_CXX_FLAGS_INIT "-stdlib++-isystem ${CMAKE_OSX_SYSROOT}/usr/include/c++/v1")
# This clang trips over libc++ 16's notes of what each macOS has. The linker still finds what is missing.
string(APPEND CMAKE_CXX_FLAGS_INIT " -D_LIBCPP_DISABLE_AVAILABILITY")
# The system's pool gives a thread only 512 KiB of stack.
string(APPEND CMAKE_CXX_FLAGS_INIT " -Wframe-larger-than=131072")
foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT -fuse-ld=lld)
endforeach()
set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_DIR}/macos_rules.cmake")
