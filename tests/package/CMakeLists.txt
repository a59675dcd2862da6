# Installs the library, then builds and runs the example against that copy, as another project would.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
set(example "${CMAKE_CURRENT_BINARY_DIR}/example")
add_test(NAME Package.Installs COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME Package.RunsTheExample COMMAND "${CMAKE_CTEST_COMMAND}"
  --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${example}"
  --build-generator "${CMAKE_GENERATOR}"
  --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
    "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}" "-DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE}"
  --test-command ${CMAKE_CROSSCOMPILING_EMULATOR} "${example}/multiply${CMAKE_EXECUTABLE_SUFFIX}")
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.RunsTheExample PROPERTIES
  FIXTURES_REQUIRED installed PASS_REGULAR_EXPRESSION "y\\[0\\] = 384\r?\n")
if(WIN32)
  set_tests_properties(Package.RunsTheExample PROPERTIES
    ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${prefix}/bin;WINEPATH=set:${prefix}/bin")
endif()

# Paths and exceptions, as they cross into the shared library and out. Windows seeks that beside the program.
add_executable(nybble_shared_tests load_test.cpp)
target_link_libraries(nybble_shared_tests PRIVATE nybble::nybble GTest::gtest_main)
set_target_properties(nybble_shared_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_test(NAME shared_library COMMAND nybble_shared_tests)
