# A toolchain file: builds for Windows x86-64 on Debian, after `scripts/setup windows`. Tests run in Wine.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
# Debian's libraries that are only headers serve every target. MinGW's own headers must come first.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
set(NYBBLE_FMT_HEADERS /usr/include CACHE PATH "")
list(APPEND CMAKE_PREFIX_PATH /usr)
get_filename_component(CMAKE_CROSSCOMPILING_EMULATOR "${CMAKE_CURRENT_LIST_DIR}/../scripts/wine" ABSOLUTE)
