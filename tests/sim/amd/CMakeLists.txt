# The HIP back end, down to its builtins. The portable kernels are built once for each wave size, and the
# matrix kernels once for each way to multiply.
set_source_files_properties(../faults_test.cpp PROPERTIES COMPILE_OPTIONS "${kernel_options}")
nybble_simulated_kernels(portable_kernels ${nybble_portable_kernels})
nybble_simulated_kernels(matrix_kernels ${nybble_matrix_kernels})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/sim)

function(nybble_simulated_as target gpu)
  nybble_simulated(${target} NYBBLE_PLATFORM_HIP NYBBLE_SIM_TARGET="${gpu}" ${ARGN})
endfunction()

add_library(nybble_sim_amd OBJECT instructions.cpp instructions_test.cpp ../targets_test.cpp)
nybble_simulated_as(nybble_sim_amd gfx90a)
target_link_libraries(nybble_sim_amd PRIVATE nybble_test_support nlohmann_json::nlohmann_json)
set_source_files_properties(instructions_test.cpp ../targets_test.cpp PROPERTIES COMPILE_OPTIONS -O0)

set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)  # The linter meets the remaining files elsewhere.
add_library(nybble_sim_hip OBJECT ../machine.cpp ../memory.cpp ../waves.cpp ${nybble_gpu_host_sources}
  ${PROJECT_SOURCE_DIR}/src/ops/info.cpp)
nybble_simulated_as(nybble_sim_hip "" NYBBLE_WITH_HIP NYBBLE_VERSION="${PROJECT_VERSION}")

function(nybble_amd_simulators wave_size)
  add_library(nybble_sim_wave${wave_size} OBJECT ../faults_test.cpp ${portable_kernels})
  nybble_simulated_as(nybble_sim_wave${wave_size} ${ARGV1})
  foreach(gpu IN LISTS ARGN)
    add_executable(nybble_sim_${gpu} ../runtime.cpp ${matrix_kernels})
    nybble_simulated_as(nybble_sim_${gpu} ${gpu})
    target_link_libraries(nybble_sim_${gpu} PRIVATE
      nybble_sim_amd nybble_sim_hip nybble_sim_wave${wave_size} nybble_device_tests nybble_test_support)
  endforeach()
endfunction()
nybble_amd_simulators(64 gfx90a gfx942)
nybble_amd_simulators(32 gfx1100 gfx1201)

set(smoke "Faults.*:Targets.*:AmdInstructions.*:Hip/Subnormals.*:Hip/*Smoke*")
string(REPLACE Cuda Hip sample "${sample}")
foreach(gpu gfx90a gfx942 gfx1100 gfx1201)
  nybble_add_simulation(${gpu}_smoke _${gpu} ${gpu} 1 ${smoke})
  nybble_add_simulation(${gpu} _${gpu} ${gpu} 13 ${sample})
endforeach()
nybble_add_simulation(gfx1030_smoke _gfx1100 gfx1030 1 ${smoke})

# A planted fault: kernels that take no care of gfx90a's flushing.
nybble_add_simulation(flushing_is_caught _gfx942 gfx90a 1 "Hip/Subnormals.InFloat16*")
set_tests_properties(sim_flushing_is_caught PROPERTIES PASS_REGULAR_EXPRESSION "outputs are wrong")
