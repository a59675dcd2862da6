# The simulator's machine beside the real CUDA back end, to compare the two.
find_package(CUDAToolkit REQUIRED)
nybble_cuda_object(nybble_fidelity_cuda on_cuda.cu ${nybble_portable_code} --expt-relaxed-constexpr)
target_link_libraries(nybble_fidelity_cuda PRIVATE nybble_settings)

add_executable(nybble_sim_fidelity fidelity_test.cpp)
nybble_simulated(nybble_sim_fidelity)
target_compile_options(nybble_sim_fidelity PRIVATE -O0)
target_link_libraries(nybble_sim_fidelity PRIVATE
  nybble_sim_machine nybble_fidelity_cuda nybble_internal GTest::gtest_main)

add_dependencies(nybble_gpu_tests nybble_sim_fidelity)
add_test(NAME cuda_sim_fidelity COMMAND nybble_sim_fidelity)
set_tests_properties(cuda_sim_fidelity PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "no such device")
