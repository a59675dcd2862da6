if(NOT MINGW)
  message(FATAL_ERROR "On Windows, nybble needs MinGW-w64's g++; see docs/windows.md")
endif()

target_sources(nybble_internal PRIVATE
  access.cpp cpu.cpp files.cpp folders.cpp glob.cpp library.cpp memory.cpp process.cpp system.cpp threads.cpp)
target_compile_definitions(nybble_settings INTERFACE NYBBLE_BUILDING)
# g++ aligns the stack to only 16 bytes on Windows, yet spills wider vectors with moves that need more.
target_compile_options(nybble_settings INTERFACE
  $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wa,-muse-unaligned-vector-move,-mbig-obj>)
