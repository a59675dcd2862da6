# Finds CUDA, and turns NYBBLE_CUDA_TARGETS into the architectures of the portable kernels.
include(CheckLanguage)

if(NOT DEFINED NYBBLE_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12.8 QUIET)
    set(nybble_found_cuda ${CUDAToolkit_FOUND})
    if(NOT nybble_found_cuda)
      message(WARNING "Building for the CPU only: ${CMAKE_CUDA_COMPILER} is older than CUDA 12.8")
    endif()
  endif()
endif()
if(nybble_found_cuda)
  option(NYBBLE_CUDA "Build the CUDA back end" ON)
else()
  option(NYBBLE_CUDA "Build the CUDA back end" OFF)
endif()
if(NOT NYBBLE_CUDA)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own checks
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # which CMake knows only from 3.25.2
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
find_package(CUDAToolkit 12.8 REQUIRED)

if(NOT NYBBLE_CUDA_TARGETS)
  # CMake asks the GPUs present while it enables the language.
  string(REGEX MATCHALL "(^|;)(8[0-9]|9[0-9]|1[0-9][0-9])-real" present "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
  string(REGEX MATCHALL "[0-9]+" present "${present}")
  list(TRANSFORM present REPLACE "^90$" "90a")
  if(NOT present)
    set(present 80 90a 100 120)
  endif()
  set(NYBBLE_CUDA_TARGETS "${present}" CACHE STRING "CUDA architectures, such as 80;90a;120" FORCE)
endif()

set(nybble_cuda_targets ${NYBBLE_CUDA_TARGETS})
list(SORT nybble_cuda_targets COMPARE NATURAL)
list(TRANSFORM nybble_cuda_targets APPEND "-real" OUTPUT_VARIABLE nybble_cuda_architectures)
# Unless a suffix ties it to one GPU, the oldest target also goes in as PTX, for every later GPU that has
# no native code.
list(GET nybble_cuda_targets 0 oldest)
if(oldest MATCHES "^[0-9]+$")
  list(APPEND nybble_cuda_architectures ${oldest}-virtual)
endif()
