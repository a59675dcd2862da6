# The GPU back end's own sources, compiled for the CPU and linked in place of the real back end.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

set(gpu ${PROJECT_SOURCE_DIR}/src/gpu)
file(GLOB kernels CONFIGURE_DEPENDS ${gpu}/*.cu ${gpu}/hopper/*_wgmma.cu)
file(GLOB host_sources CONFIGURE_DEPENDS ${gpu}/*.cpp)
foreach(kernel IN LISTS kernels)
  file(STRINGS ${kernel} is_built_for_each_decoding REGEX NYBBLE_DECODING)
  if(is_built_for_each_decoding)
    list(APPEND tensor_core_kernels ${kernel})
  endif()
endforeach()
list(REMOVE_ITEM kernels ${tensor_core_kernels})
list(REMOVE_ITEM host_sources ${gpu}/linear.cpp)  # Its table differs with the wave size.
# Warnings about kernels are left to the compilers that they are written for.
set_source_files_properties(faults_test.cpp ${kernels} ${tensor_core_kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-O1;-w;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

function(nybble_simulated target wave_size)
  target_include_directories(${target} BEFORE PRIVATE shadow ..)
  target_compile_definitions(${target} PRIVATE
    NYBBLE_PRIMITIVES="sim/primitives.hpp" NYBBLE_SIM_WAVE_SIZE=${wave_size} ${ARGN})
  target_link_libraries(${target} PRIVATE nybble_settings)
endfunction()

# Nothing here depends on the wave size.
add_library(nybble_simulator OBJECT
  hopper.cpp instructions.cpp machine.cpp memory.cpp ${host_sources} ${PROJECT_SOURCE_DIR}/src/ops/info.cpp)
nybble_simulated(nybble_simulator 32 NYBBLE_WITH_CUDA NYBBLE_VERSION="${PROJECT_VERSION}")

foreach(wave_size 32 64)
  add_executable(nybble_sim${wave_size} faults_test.cpp runtime.cpp ${gpu}/linear.cpp ${kernels})
  nybble_simulated(nybble_sim${wave_size} ${wave_size})
  target_link_libraries(nybble_sim${wave_size} PRIVATE nybble_simulator nybble_device_tests nybble_test_support)
endforeach()

get_target_property(wave64_sources nybble_sim64 SOURCES)
list(FILTER wave64_sources EXCLUDE REGEX "gemm_w?g?mma")
set_target_properties(nybble_sim64 PROPERTIES SOURCES "${wave64_sources}")
target_compile_definitions(nybble_sim32 PRIVATE NYBBLE_WITH_MMA NYBBLE_WITH_HOPPER)
foreach(decoding Nvfp4 Mxfp4 Mxfp8 Fp8 CodeBook)
  add_library(nybble_sim_${decoding} OBJECT ${tensor_core_kernels})
  nybble_simulated(nybble_sim_${decoding} 32 NYBBLE_DECODING=k${decoding})
  target_link_libraries(nybble_sim32 PRIVATE nybble_sim_${decoding})
endforeach()

target_sources(nybble_simulator PRIVATE tcgen05.cpp tensor_memory.cpp)
target_sources(nybble_sim32 PRIVATE tcgen05_test.cpp)
set_source_files_properties(tcgen05_test.cpp PROPERTIES COMPILE_OPTIONS -O0)

function(nybble_add_simulation name wave_size gpu one_in filter)
  add_test(NAME sim_${name} COMMAND nybble_sim${wave_size} --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(sim_${name} PROPERTIES
    LABELS sim ENVIRONMENT "NYBBLE_SIM_GPU=${gpu};NYBBLE_TEST_ONE_IN=${one_in}")
endfunction()

# The whole suite takes many minutes here, so CTest runs the smoke tests whole and a sample of the rest.
set(sample "Cuda/*-*Smoke*:*MoreTilesThan*:*ManyLaps*:*Thousands*:*ManyExperts*:*Selftest*:*NarrowAndRagged*")
nybble_add_simulation(sm_90_smoke 32 sm_90 1 "Faults.*:Cuda/*Smoke*")
nybble_add_simulation(sm_90 32 sm_90 13 ${sample})
nybble_add_simulation(tcgen05 32 sm_100a 1 "Tcgen05.*")
nybble_add_simulation(sm_80 32 sm_80 1 "Cuda/*Smoke*")
nybble_add_simulation(sm_86 32 sm_86 1 "Cuda/*Smoke*:Cuda/Multiply.EveryFormatAndType*")
nybble_add_simulation(wave64_smoke 64 gfx90a 1 "Faults.*:Cuda/*Smoke*")
nybble_add_simulation(wave64 64 gfx90a 13 ${sample})
