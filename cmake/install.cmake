# The shared library, which exports only what include/nybble declares, and its CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(nybble SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
add_library(nybble::nybble ALIAS nybble)
target_link_libraries(nybble PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,nybble_internal>")
target_link_options(nybble PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-undefined>)
target_compile_features(nybble PUBLIC cxx_std_20)
target_include_directories(nybble PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(nybble PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# The headers for kernel authors, which need no library.
add_library(nybble_device INTERFACE)
add_library(nybble::device ALIAS nybble_device)
set_target_properties(nybble_device PROPERTIES EXPORT_NAME device)
target_compile_features(nybble_device INTERFACE cxx_std_20)
target_include_directories(nybble_device INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
write_basic_package_version_file(nybble-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS nybble nybble_device EXPORT nybble)
install(DIRECTORY include/nybble TYPE INCLUDE)
install(EXPORT nybble NAMESPACE nybble:: FILE nybble-config.cmake DESTINATION ${package_folder})
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/nybble-config-version.cmake" DESTINATION ${package_folder})
