# The SYCL back end without an Intel GPU: run on OpenCL's CPU device, and compiled by the GPUs' driver.

# The CPU's driver takes up to minutes to optimize a kernel, which icpx has optimized already. Told not to, it
# forms sub-groups only if it may still vectorize. Its results are kept from one build to the next.
set(on_the_cpu NYBBLE_SYCL_CPU=1 SYCL_PROGRAM_APPEND_COMPILE_OPTIONS=-cl-opt-disable CL_CONFIG_CPU_O0_VECTORIZATION=1
  SYCL_CACHE_PERSISTENT=1 "SYCL_CACHE_DIR=${PROJECT_SOURCE_DIR}/build/sycl-cache")

function(nybble_add_sycl_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "SAYS" "COMMAND;ENVIRONMENT")
  add_test(NAME sycl_${name} COMMAND ${test_COMMAND})
  set_tests_properties(sycl_${name} PROPERTIES LABELS sycl_cpu FAIL_REGULAR_EXPRESSION "no such device"
    ENVIRONMENT "${on_the_cpu};${test_ENVIRONMENT}")
  if(test_SAYS)
    set_tests_properties(sycl_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${test_SAYS}")
  endif()
endfunction()

add_library(nybble_test_queues SHARED queues.cpp)
target_link_libraries(nybble_test_queues PUBLIC nybble_sycl_runtime)
add_executable(nybble_sycl_tests queues_test.cpp)
target_link_libraries(nybble_sycl_tests PRIVATE
  nybble_test_queues nybble_test_support nybble_internal GTest::gtest_main)
target_compile_options(nybble_test_queues PRIVATE -O0)
target_compile_options(nybble_sycl_tests PRIVATE -O0)

# All that matters of another release's runtime is its name.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(nybble_other_sycl SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
set_target_properties(nybble_other_sycl PROPERTIES OUTPUT_NAME sycl SOVERSION 1)

add_custom_target(nybble_sycl_checks)
add_dependencies(nybble_sycl_checks nybble nybble_cli nybble_other_sycl nybble_sycl_tests nybble_tests)

set(selftest nybble_cli selftest --device sycl)
# As in the simulator, the smoke tests run whole, and of the other multiplies a sample.
set(suite nybble_tests --gtest_brief=1)
set(longest "*/Large.*:*MoreTilesThan*:*ManyLaps*:*Thousands*:*ManyExperts*:*Selftest*:*NarrowAndRagged*")
nybble_add_sycl_test(smoke COMMAND ${suite} --gtest_filter=Sycl/*Smoke*)
nybble_add_sycl_test(sample COMMAND ${suite} --gtest_filter=Sycl/*-*Smoke*:${longest}
  ENVIRONMENT NYBBLE_TEST_ONE_IN=13)
nybble_add_sycl_test(selftest COMMAND ${selftest})
nybble_add_sycl_test(queues COMMAND nybble_sycl_tests --gtest_filter=Sycl/*)
nybble_add_sycl_test(hides_the_cpu COMMAND ${selftest} SAYS "this machine and build have cpu\n"
  ENVIRONMENT NYBBLE_SYCL_CPU=0 ONEAPI_DEVICE_SELECTOR=opencl:cpu)
nybble_add_sycl_test(refuses_flushing COMMAND ${selftest} SAYS "flushes subnormals to zero"
  ENVIRONMENT SYCL_PROGRAM_APPEND_COMPILE_OPTIONS=-cl-denorms-are-zero)
nybble_add_sycl_test(refuses_narrow_waves COMMAND ${selftest} SAYS "does not form sub-groups"
  ENVIRONMENT CL_CONFIG_CPU_O0_VECTORIZATION=0 SYCL_CACHE_PERSISTENT=0)
nybble_add_sycl_test(refuses_two_runtimes COMMAND nybble_sycl_tests --gtest_filter=TwoRuntimes.*
  ENVIRONMENT LD_PRELOAD=$<TARGET_SONAME_FILE:nybble_other_sycl>)

cmake_path(GET NYBBLE_SYCL_COMPILER PARENT_PATH oneapi)
# For the Arc A770, which has no fp64.
nybble_add_sycl_test(code COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check-code" "${oneapi}/compiler"
  $<TARGET_FILE:nybble> acm-g10)
find_program(NYBBLE_TEST_OCLOC ocloc DOC "The offline compiler of Intel's GPU driver")
if(NOT NYBBLE_TEST_OCLOC)
  set_tests_properties(sycl_code PROPERTIES DISABLED ON)
endif()

if(NYBBLE_BUILD_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_dependencies(nybble_sycl_checks nybble_python)
  nybble_add_sycl_test(xpu_torch ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python"
    COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/xpu_torch.py" $<TARGET_FILE:nybble_test_queues>)
endif()
