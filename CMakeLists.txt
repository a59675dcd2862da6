cmake_minimum_required(VERSION 3.24)
project(nybble VERSION 0.2.0 LANGUAGES CXX)

option(NYBBLE_BUILD_TESTS "Build the C++ tests" OFF)
option(NYBBLE_BUILD_PYTHON "Build the Python package, into <build>/python" OFF)
option(NYBBLE_BUILD_FUZZER "Build the fuzzer of checkpoints; see the preset fuzz" OFF)
option(NYBBLE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/dependencies.cmake)

# What every source file of the project is compiled with. Encoders are bit-exact only without contraction.
add_library(nybble_settings INTERFACE)
target_include_directories(nybble_settings INTERFACE include src)
target_link_libraries(nybble_settings INTERFACE fmt::fmt-header-only)
target_compile_options(nybble_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  # g++ 13 suspects every function that takes a temporary and returns a reference.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-dangling-reference>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${NYBBLE_WERROR}>>:-Werror>")

# The library with its private symbols, for the command, the binding and the tests. Each folder adds its own
# sources.
add_library(nybble_internal STATIC
  src/core/fail.cpp
  src/core/tensor.cpp
  src/formats/names.cpp
  src/formats/reference.cpp
  src/ops/calibrate.cpp
  src/ops/column_order.cpp
  src/ops/dequantize.cpp
  src/ops/expert_block.cpp
  src/ops/gemm.cpp
  src/ops/gradients.cpp
  src/ops/grid.cpp
  src/ops/info.cpp
  src/ops/linear.cpp
  src/ops/multiply.cpp
  src/ops/nesting.cpp
  src/ops/norm.cpp
  src/ops/operands.cpp
  src/ops/pack.cpp
  src/ops/parts.cpp
  src/ops/quantize.cpp
  src/ops/scales.cpp
  src/ops/slice.cpp)
target_link_libraries(nybble_internal PUBLIC nybble_settings)
set_source_files_properties(src/ops/info.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")

add_subdirectory(src/checkpoint)
add_subdirectory(src/checks)
add_subdirectory(src/cli)
add_subdirectory(src/cpu)
add_subdirectory(src/models)
add_subdirectory(src/os)
include(src/gpu/sources.cmake)
include(cmake/cuda.cmake)
if(NYBBLE_CUDA)
  add_subdirectory(src/gpu)
endif()
include(cmake/hip.cmake)
if(NYBBLE_HIP)
  add_subdirectory(src/gpu/platform/hip)
endif()
include(cmake/sycl.cmake)
if(NYBBLE_SYCL)
  add_subdirectory(src/gpu/platform/sycl)
endif()

include(cmake/install.cmake)

if(NYBBLE_BUILD_TESTS)
  enable_testing()
  find_program(NYBBLE_TEST_NVCC_12 nvcc PATHS "${PROJECT_SOURCE_DIR}/.cuda-12.9/bin" NO_DEFAULT_PATH
    DOC "CUDA 12.9's nvcc, the last that knows sm_101")
  if(NYBBLE_CUDA AND NYBBLE_CUDA_DRIVER_ONLY)
    set(NYBBLE_CUDA OFF)  # What the tests add for it calls CUDA's runtime.
    add_subdirectory(tests/driver_only)
  endif()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/blackwell)
  if(NYBBLE_HIP)
    add_subdirectory(tests/hip)
  endif()
  add_subdirectory(tests/package)
  add_subdirectory(tests/sim)
  if(NYBBLE_SYCL)
    add_subdirectory(tests/sycl)
  endif()
  add_subdirectory(tests/targets)
  add_subdirectory(tests/tcgen05)
endif()

if(NYBBLE_BUILD_FUZZER)
  add_subdirectory(tests/fuzz)
endif()

if(NYBBLE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
