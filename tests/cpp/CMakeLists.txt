set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
nybble_require(GTest google/googletest v1.15.2 1.11)

add_library(nybble_test_support OBJECT
  support/compare.cpp
  support/data.cpp
  support/device_test.cpp
  support/product.cpp)
target_include_directories(nybble_test_support PUBLIC .)
target_link_libraries(nybble_test_support PUBLIC nybble_checks GTest::gtest)

# What runs on every device, the simulator included.
add_library(nybble_device_tests OBJECT
  arguments_test.cpp
  blocks_test.cpp
  calibrate_test.cpp
  experts_test.cpp
  fast_paths_test.cpp
  fp4_test.cpp
  finite_test.cpp
  gemm_test.cpp
  given_scales_test.cpp
  gradients_test.cpp
  integers_test.cpp
  linear_test.cpp
  numerics_test.cpp
  optimizer_test.cpp
  pack_test.cpp
  quantize_test.cpp
  rounding_test.cpp
  selection_test.cpp
  selftest_test.cpp
  slice_test.cpp
  vectors_test.cpp)
target_link_libraries(nybble_device_tests PUBLIC nybble_test_support nybble_internal GTest::gtest_main)

add_library(nybble_cpu_tests OBJECT cpu_selection_test.cpp cpu_test.cpp)
target_link_libraries(nybble_cpu_tests PRIVATE nybble_device_tests)

add_executable(nybble_tests
  checks_test.cpp
  elements_test.cpp
  float64_test.cpp
  large_test.cpp
  search_test.cpp
  target_test.cpp
)
target_link_libraries(nybble_tests PRIVATE nybble_cpu_tests nybble_device_tests nybble_test_support)
if(NYBBLE_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(nybble_tests PRIVATE contexts_test.cpp streams_test.cpp)
  target_link_libraries(nybble_tests PRIVATE CUDA::cudart_static)
endif()
add_custom_target(nybble_gpu_tests DEPENDS nybble_tests)  # Every program with the label gpu.
# The loops that take time are in src/ and in support/.
target_compile_options(nybble_device_tests PRIVATE -O0)
target_compile_options(nybble_cpu_tests PRIVATE -O0)
target_compile_options(nybble_tests PRIVATE -O0)

# One process for each group: starting a GPU costs more than most tests.
function(nybble_add_test name filter labels)
  add_test(NAME ${name} COMMAND nybble_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES LABELS "${labels}"
    SKIP_REGULAR_EXPRESSION "no such device;needs 12 GiB")
endfunction()

nybble_add_test(cpu "-Cuda*:Hip*:Sycl*:*/Large.*" "")
nybble_add_test(cpu_large "Cpu/Large.*" large)
nybble_add_test(cuda "Cuda*-*/Large.*" gpu)
nybble_add_test(cuda_large "Cuda/Large.*" "gpu;large")
nybble_add_test(hip "Hip*-*/Large.*" hip)
nybble_add_test(hip_large "Hip/Large.*" "hip;large")
nybble_add_test(sycl "Sycl*-*/Large.*" sycl)
nybble_add_test(sycl_large "Sycl/Large.*" "sycl;large")

include(cpu_emulated.cmake)
