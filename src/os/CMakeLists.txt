# The headers here are portable. Each family of systems implements them in a folder of its own.
target_sources(nybble_internal PRIVATE
  posix/access.cpp posix/cpu.cpp posix/files.cpp posix/folders.cpp posix/glob.cpp posix/library.cpp
  posix/memory.cpp posix/process.cpp)
target_link_libraries(nybble_internal PRIVATE ${CMAKE_DL_LIBS})
