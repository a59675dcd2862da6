# Adds Blackwell's kernels to the simulator. tests/sim/CMakeLists.txt includes this.
set(here ${CMAKE_CURRENT_LIST_DIR})
set(multiplies scaled_mma.cu tcgen05.cu)

foreach(kernel IN LISTS multiplies)
  execute_process(COMMAND sed -f ${here}/plant.sed ${gpu}/linear/kernels/${kernel} OUTPUT_VARIABLE planted
    COMMAND_ERROR_IS_FATAL ANY)
  file(CONFIGURE OUTPUT planted/${kernel} CONTENT "@planted@" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${here}/plant.sed ${gpu}/linear/kernels/${kernel})
endforeach()

list(TRANSFORM multiplies PREPEND ${gpu}/linear/kernels/)
set(blackwell_kernels ${gpu}/linear/fp4/arrange.cu ${gpu}/convert/with_cvt.cu ${multiplies})
set_source_files_properties(${blackwell_kernels} ${here}/planted_test.cpp PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
set_source_files_properties(${here}/instructions_test.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_library(nybble_sim_blackwell OBJECT
  scaled_mma.cpp ${gpu}/blackwell/opt_in.cpp ${blackwell_kernels}
  ${here}/instructions_test.cpp ${here}/planted_test.cpp)
nybble_simulated(nybble_sim_blackwell)
target_include_directories(nybble_sim_blackwell PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(nybble_sim_blackwell PRIVATE nybble_test_support)
target_link_libraries(nybble_sim32 PRIVATE nybble_sim_blackwell)
target_compile_definitions(nybble_sim32 PRIVATE NYBBLE_WITH_BLACKWELL NYBBLE_WITH_SCALED_MMA NYBBLE_WITH_TCGEN05)

# The rest are variables of the environment. Each repeat takes new schedules.
function(nybble_simulate_blackwell name gpu repeats filter)
  add_test(NAME sim_${gpu}_${name}
    COMMAND nybble_sim32 --gtest_brief=1 --gtest_repeat=${repeats} --gtest_filter=${filter})
  set_tests_properties(sim_${gpu}_${name} PROPERTIES
    LABELS sim ENVIRONMENT "NYBBLE_SIM_GPU=${gpu};${ARGN}" FAIL_REGULAR_EXPRESSION "needs (a Blackwell|NYBBLE_SIM)")
endfunction()

function(nybble_simulate_fp4 gpu kernel planted)
  set(one_block NYBBLE_SIM_MULTIPROCESSORS=1)
  nybble_simulate_blackwell(fp4 ${gpu} 1 "Cuda/*Fp4.*:BlackwellConversions.*" NYBBLE_TEST_KERNELS=${kernel})
  nybble_simulate_blackwell(orders ${gpu} 8 "Cuda/NativeFp4.SeveralLaps*" NYBBLE_TEST_KERNELS=${kernel} ${one_block})
  nybble_simulate_blackwell(planted ${gpu} 1 PlantedFaults.${planted} ${one_block})
  nybble_simulate_blackwell(portable ${gpu} 1 "Cuda/Multiply.Smoke*:Cuda/Selection.*")
  nybble_simulate_blackwell(opted_in ${gpu} 1 "*OnlyAfterOptingIn*" NYBBLE_BLACKWELL_FP4=1)
endfunction()

nybble_simulate_fp4(sm_100a tcgen05 InTcgen05)
nybble_simulate_fp4(sm_120a scaled_mma InScaledMma)
nybble_simulate_blackwell(selftest sm_100a 1 "Cuda/Selftest.Passes*")
nybble_simulate_blackwell(layouts sm_120a 1 "BlackwellLayouts.*")
set_tests_properties(sim_sm_120a_layouts PROPERTIES SKIP_REGULAR_EXPRESSION "is not set")
nybble_simulate_blackwell(bad_switch sm_120a 1 "Cuda/*OnlyAfterOptingIn*" NYBBLE_BLACKWELL_FP4=yes)
nybble_simulate_blackwell(conversions sm_120a 1
  "Cuda/Quantize.*:Cuda/Pack.IsLossless*:Cuda/Vectors.Nvfp4*:Cuda/Vectors.Mx*-*Millions*:*MoreRows*" NYBBLE_BLACKWELL_FP4=1)
