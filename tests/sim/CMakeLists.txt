# The GPU back end's own sources, compiled for the CPU and linked in place of the real back end.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

# Warnings about kernels are left to the compilers that they are written for.
set(kernel_options -O1 -w -fsanitize=alignment -fsanitize-undefined-trap-on-error)
set(gpu ${PROJECT_SOURCE_DIR}/src/gpu)
set_source_files_properties(faults_test.cpp PROPERTIES COMPILE_OPTIONS "${kernel_options}")

# Joined as in the real builds, where one file's names can hide another's.
function(nybble_simulated_kernels name)
  nybble_joined(source ${name}.cpp ${ARGN})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${kernel_options}")
  set(${name} ${source} PARENT_SCOPE)
endfunction()

nybble_simulated_kernels(portable_kernels ${nybble_portable_kernels} gpu/gemm/gemm_mma.cu)
nybble_simulated_kernels(mma_kernels ${nybble_mma_kernels})
set(kernels ${gpu}/gemm/gemm_wgmma.cu ${gpu}/linear/rounding.cu ${gpu}/training/gradient_mma.cu)
set(byte_kernels ${nybble_rounded_mma_kernels} ${nybble_rounded_wgmma_kernels})
set_source_files_properties(${kernels} ${nybble_wgmma_kernels} ${byte_kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")

function(nybble_simulated target)
  target_include_directories(${target} BEFORE PRIVATE
    ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shadow ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${target} PRIVATE NYBBLE_PRIMITIVES="sim/primitives.hpp" ${ARGN})
  target_link_libraries(${target} PRIVATE nybble_settings)
endfunction()

add_library(nybble_sim_machine OBJECT byte_instructions.cpp instructions.cpp machine.cpp memory.cpp waves.cpp)
nybble_simulated(nybble_sim_machine)

add_library(nybble_simulator OBJECT hopper.cpp ${PROJECT_SOURCE_DIR}/src/ops/info.cpp)
nybble_simulated(nybble_simulator NYBBLE_WITH_CUDA NYBBLE_VERSION="${PROJECT_VERSION}")

add_executable(nybble_sim32 faults_test.cpp runtime.cpp ${nybble_gpu_host_sources} ${gpu}/linear/wgmma/plan.cpp
  ${portable_kernels} ${kernels})
nybble_simulated(nybble_sim32)
target_link_libraries(nybble_sim32 PRIVATE
  nybble_sim_machine nybble_simulator nybble_device_tests nybble_test_support)

target_compile_definitions(nybble_sim32 PRIVATE NYBBLE_WITH_MMA NYBBLE_WITH_HOPPER)
foreach(decoding IN LISTS nybble_decodings)
  add_library(nybble_sim_${decoding} OBJECT ${mma_kernels} ${nybble_wgmma_kernels})
  if(decoding IN_LIST nybble_byte_decodings)
    target_sources(nybble_sim_${decoding} PRIVATE ${byte_kernels})
  endif()
  nybble_simulated(nybble_sim_${decoding} NYBBLE_DECODING=k${decoding})
  target_link_libraries(nybble_sim32 PRIVATE nybble_sim_${decoding})
endforeach()

target_sources(nybble_simulator PRIVATE tcgen05.cpp tensor_memory.cpp)
target_sources(nybble_sim32 PRIVATE tcgen05_test.cpp)
set_source_files_properties(tcgen05_test.cpp PROPERTIES COMPILE_OPTIONS -O0)

function(nybble_add_simulation name program gpu one_in filter)
  add_test(NAME sim_${name} COMMAND nybble_sim${program} --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(sim_${name} PROPERTIES
    LABELS sim ENVIRONMENT "NYBBLE_SIM_GPU=${gpu};NYBBLE_TEST_ONE_IN=${one_in}")
endfunction()

# The whole suite takes many minutes here, so CTest runs the smoke tests whole and a sample of the rest.
set(sample "Cuda/*-*Smoke*:*MoreTilesThan*:*ManyLaps*:*Thousands*:*ManyExperts*:*Selftest*:*NarrowAndRagged*")
nybble_add_simulation(sm_90_smoke 32 sm_90 1 "Faults.*:Cuda/*Smoke*")
nybble_add_simulation(sm_90 32 sm_90 13 ${sample})
nybble_add_simulation(tcgen05 32 sm_100a 1 "Tcgen05.*")
nybble_add_simulation(sm_75_smoke 32 sm_75 1 "Cuda/*Smoke*")
nybble_add_simulation(sm_75 32 sm_75 13 ${sample})
nybble_add_simulation(sm_80 32 sm_80 1 "Cuda/*Smoke*")
nybble_add_simulation(sm_86 32 sm_86 1 "Cuda/*Smoke*:Cuda/Multiply.EveryFormatAndType*")
nybble_add_simulation(sm_89 32 sm_89 1 "Cuda/Rounding.Smoke*:Cuda/Rounding.EveryPair*")

include(../blackwell/simulated.cmake)
add_subdirectory(amd)
if(NYBBLE_CUDA)
  add_subdirectory(fidelity)
endif()
