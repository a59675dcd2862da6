# What takes nvcc. simulated.cmake has the rest.
if(NOT NYBBLE_CUDA)
  return()
endif()

# The machine code of each target, whether or not this build has it.
find_program(NYBBLE_TEST_CUOBJDUMP cuobjdump HINTS "${PROJECT_SOURCE_DIR}/.cuda-tools/bin" "${CUDAToolkit_BIN_DIR}")

function(nybble_test_sass nvcc)
  foreach(target IN LISTS ARGN)
    add_test(NAME sass_sm_${target}
      COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check-sass" "${nvcc}" "${NYBBLE_TEST_CUOBJDUMP}" ${target})
    set_tests_properties(sass_sm_${target} PROPERTIES LABELS targets SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

nybble_test_sass("${CMAKE_CUDA_COMPILER}" 100a 120a)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
  nybble_test_sass("${CMAKE_CUDA_COMPILER}" 103a 121a)
endif()
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
  nybble_test_sass("${CMAKE_CUDA_COMPILER}" 110a)
  nybble_test_sass("${NYBBLE_TEST_NVCC_12}" 101a)
else()
  nybble_test_sass("${CMAKE_CUDA_COMPILER}" 101a)
endif()

# All of both kernels that an H100 can run.
if("90a" IN_LIST nybble_cuda_targets)
  add_executable(nybble_blackwell_on_hopper on_hopper_test.cpp on_hopper.cu)
  set_target_properties(nybble_blackwell_on_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(nybble_blackwell_on_hopper BEFORE PRIVATE shadow ..)
  target_compile_options(nybble_blackwell_on_hopper PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>" "$<$<COMPILE_LANGUAGE:CXX>:-O1>")
  target_link_libraries(nybble_blackwell_on_hopper PRIVATE nybble_checks GTest::gtest_main)
  add_dependencies(nybble_gpu_tests nybble_blackwell_on_hopper)
  add_test(NAME cuda_blackwell_on_hopper COMMAND nybble_blackwell_on_hopper)
  set_tests_properties(cuda_blackwell_on_hopper PROPERTIES
    LABELS gpu TIMEOUT 120 SKIP_REGULAR_EXPRESSION "no such device")
endif()
