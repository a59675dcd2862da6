# Installs the library, then builds and runs the example against that copy, as another project would.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME Package.Installs COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME Package.RunsTheExample COMMAND "${CMAKE_CTEST_COMMAND}"
  --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${CMAKE_CURRENT_BINARY_DIR}/example"
  --build-generator "${CMAKE_GENERATOR}"
  --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
    "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
  --test-command multiply)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.RunsTheExample PROPERTIES
  FIXTURES_REQUIRED installed PASS_REGULAR_EXPRESSION "y\\[0\\] = 384\n")
