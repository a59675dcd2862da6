# nybble/device/target.hpp, compiled for every architecture that the installed compilers know.
find_program(NYBBLE_TEST_NVCC nvcc)
find_program(NYBBLE_TEST_CLANG clang++-22)

function(nybble_test_target target compiler source)
  add_test(NAME target_${target} COMMAND ${compiler} -std=c++20 "-I${PROJECT_SOURCE_DIR}/include" ${ARGN}
    -DNYBBLE_TARGET="${target}" "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o ${target}.o)
  set_tests_properties(target_${target} PROPERTIES LABELS targets)
  if(NOT compiler)
    set_tests_properties(target_${target} PROPERTIES DISABLED ON)
  endif()
endfunction()

set(nvidia_targets sm_80)
if(NYBBLE_TEST_NVCC)
  execute_process(COMMAND "${NYBBLE_TEST_NVCC}" --help OUTPUT_VARIABLE help)
  string(REGEX MATCHALL "'sm_(75|[89][0-9]|1[0-2][0-9])[af]?'" nvidia_targets "${help}")
  string(REPLACE "'" "" nvidia_targets "${nvidia_targets}")
  list(REMOVE_DUPLICATES nvidia_targets)
endif()
foreach(target IN LISTS nvidia_targets)
  nybble_test_target(${target} "${NYBBLE_TEST_NVCC}" nvidia.cu -cubin -arch=${target} -Werror=all-warnings)
endforeach()
foreach(target sm_101 sm_101f sm_101a)
  if(NOT target IN_LIST nvidia_targets)
    nybble_test_target(${target} "${NYBBLE_TEST_NVCC_12}" nvidia.cu -cubin -arch=${target} -Werror=all-warnings)
  endif()
endforeach()

foreach(target gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1201 gfx9-generic gfx11-generic)
  nybble_test_target(${target} "${NYBBLE_TEST_CLANG}" amd.hip
    -O1 -S --offload-arch=${target} --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib)
endforeach()
