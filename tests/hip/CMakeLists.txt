# What can be learned of the HIP back end's binary without an AMD GPU.
find_library(NYBBLE_TEST_HIP_RUNTIME NAMES libamdhip64.so.7 libamdhip64.so.6 PATHS /opt/rocm/lib
  DOC "A real HIP runtime to load")

function(nybble_add_hip_test name)
  add_test(NAME hip_${name} COMMAND ${ARGN})
  set_tests_properties(hip_${name} PROPERTIES LABELS targets SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endfunction()

file(REAL_PATH "${NYBBLE_HIP_COMPILER}" compiler)
cmake_path(GET compiler PARENT_PATH llvm)
nybble_add_hip_test(code "${CMAKE_CURRENT_SOURCE_DIR}/check-code" "${llvm}" $<TARGET_FILE:nybble>
  ${NYBBLE_HIP_TARGETS})

# Two copies: one as PyTorch bundles it, and one as a system has it.
add_library(nybble_mock_hip OBJECT mock_runtime.cpp)
set_target_properties(nybble_mock_hip PROPERTIES CXX_VISIBILITY_PRESET default)
foreach(copy bundled system)
  add_library(nybble_${copy}_hip SHARED $<TARGET_OBJECTS:nybble_mock_hip>)
  set_target_properties(nybble_${copy}_hip PROPERTIES OUTPUT_NAME amdhip64 LIBRARY_OUTPUT_DIRECTORY ${copy})
endforeach()
set_target_properties(nybble_system_hip PROPERTIES SOVERSION 7)

add_executable(nybble_hip_tests runtime_test.cpp)
add_dependencies(nybble_hip_tests nybble_bundled_hip nybble_system_hip)
target_compile_definitions(nybble_hip_tests PRIVATE NYBBLE_BUNDLED_RUNTIME="$<TARGET_FILE:nybble_bundled_hip>")
target_link_libraries(nybble_hip_tests PRIVATE nybble nybble_settings GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(nybble_mock_hip PRIVATE -O0)
target_compile_options(nybble_hip_tests PRIVATE -O0)

function(nybble_add_runtime_test name suite search_path)
  nybble_add_hip_test(${name} nybble_hip_tests --gtest_filter=${suite}.*)
  set_tests_properties(hip_${name} PROPERTIES ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:${search_path}")
endfunction()

cmake_path(GET NYBBLE_TEST_HIP_RUNTIME PARENT_PATH rocm)
nybble_add_runtime_test(real_runtime RealRuntime "${rocm}")
if(NOT NYBBLE_TEST_HIP_RUNTIME)
  set_tests_properties(hip_real_runtime PROPERTIES DISABLED ON)
endif()
nybble_add_hip_test(without_runtime nybble_hip_tests --gtest_filter=WithoutRuntime.*)

# The mock's devices are these three.
if(NOT (gfx942 IN_LIST NYBBLE_HIP_TARGETS AND gfx1100 IN_LIST NYBBLE_HIP_TARGETS AND gfx1030 IN_LIST NYBBLE_HIP_TARGETS))
  return()
endif()
nybble_add_runtime_test(system_runtime OnTheSearchPath "${CMAKE_CURRENT_BINARY_DIR}/system")
nybble_add_runtime_test(bundled_runtime AlreadyLoaded "${CMAKE_CURRENT_BINARY_DIR}/system")
if(NYBBLE_BUILD_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  nybble_add_hip_test(rocm_torch Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/rocm_torch.py"
    $<TARGET_FILE:nybble_bundled_hip>)
  set_tests_properties(hip_rocm_torch PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endif()
