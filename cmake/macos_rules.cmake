# Read after CMake's own rules, which know of @rpath only on a Mac.
set(CMAKE_SHARED_LIBRARY_RUNTIME_C_FLAG -Wl,-rpath,)
