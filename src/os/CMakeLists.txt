# The headers here are portable. Each family of systems implements them in a folder of its own.
target_sources(nybble_internal PRIVATE x86.cpp)

if(WIN32)
  add_subdirectory(windows)
  return()
endif()

if(APPLE)
  target_sources(nybble_internal PRIVATE macos/threads.cpp)
else()
  find_package(OpenMP REQUIRED COMPONENTS CXX GLOBAL)
  target_sources(nybble_internal PRIVATE openmp/threads.cpp)
  target_link_libraries(nybble_internal PRIVATE OpenMP::OpenMP_CXX)
endif()

target_sources(nybble_internal PRIVATE
  posix/access.cpp posix/files.cpp posix/folders.cpp posix/glob.cpp posix/library.cpp posix/memory.cpp
  posix/process.cpp)
target_link_libraries(nybble_internal PRIVATE ${CMAKE_DL_LIBS})
if(NOT APPLE)
  target_sources(nybble_internal PRIVATE linux/cpu.cpp linux/system.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL arm64)
  target_sources(nybble_internal PRIVATE macos/access.cpp macos/cpu.cpp macos/system.cpp)
else()
  message(FATAL_ERROR "On macOS, nybble needs an Apple processor, and a CMake built for one")
endif()
