# Finds CUDA, and turns NYBBLE_CUDA_TARGETS into the code that the portable kernels are compiled to.
include(CheckLanguage)

# NVIDIA's runtime for Windows links only with MSVC.
option(NYBBLE_CUDA_DRIVER_ONLY "Load the kernels through CUDA's driver, and link no runtime" ${WIN32})

if(NOT DEFINED NYBBLE_CUDA AND NOT NYBBLE_CUDA_DRIVER_ONLY)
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

# `nvcc -E` shows ccache the code of only one target, so an edit to another's would find the old object.
if(NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER $ENV{CMAKE_CUDA_COMPILER_LAUNCHER} CACHE STRING "A cache to run nvcc through")
endif()
if(CMAKE_CUDA_COMPILER_LAUNCHER)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env CCACHE_DEPEND=1)
endif()

if(NYBBLE_CUDA_DRIVER_ONLY)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_driver_only.cmake)
else()
  set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own checks
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # which CMake knows only from 3.25.2
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  find_package(CUDAToolkit 12.8 REQUIRED)
  target_link_libraries(nybble_internal PUBLIC CUDA::cudart_static)

  # Makes the object library `name` of one source, which nvcc compiles with the remaining arguments.
  function(nybble_cuda_object name source)
    add_library(${name} OBJECT ${source})
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(${name} PRIVATE ${ARGN})
  endfunction()
endif()

if(NOT NYBBLE_CUDA_TARGETS)
  # CMake asks the GPUs present while it enables the language.
  string(REGEX MATCHALL "(^|;)(75|8[0-9]|9[0-9]|1[0-9][0-9])-real" present "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
  string(REGEX MATCHALL "[0-9]+" present "${present}")
  list(TRANSFORM present REPLACE "^90$" "90a")
  if(NOT present)
    set(present 75 80 90a 100 120)
  endif()
  set(NYBBLE_CUDA_TARGETS "${present}" CACHE STRING "CUDA architectures, such as 80;90a;120" FORCE)
endif()

set(nybble_cuda_targets ${NYBBLE_CUDA_TARGETS})
list(SORT nybble_cuda_targets COMPARE NATURAL)

# nvcc's option for the machine code of a target, such as 90a.
function(nybble_exact_code out)
  list(TRANSFORM ARGN REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
  set(${out} ${ARGN} PARENT_SCOPE)
endfunction()

# The portable kernels use nothing newer than sm_90 has. So later GPUs get their machine code from its PTX,
# which spares the slower half of the compiler a run for each.
list(TRANSFORM nybble_cuda_targets REPLACE "^90a$" 90 OUTPUT_VARIABLE plain_targets)
nybble_exact_code(nybble_portable_code ${plain_targets})
# One target also goes in as PTX, for every later GPU that has no native code: the oldest that no suffix ties to
# one GPU. Turing's code has no use for bfloat16 tensor cores, so it serves only if there is no other.
set(portable ${nybble_cuda_targets})
list(FILTER portable INCLUDE REGEX "^[0-9]+$")
if(NOT portable STREQUAL 75)
  list(REMOVE_ITEM portable 75)
endif()
if(portable)
  list(GET portable 0 portable)
  list(APPEND nybble_portable_code -gencode=arch=compute_${portable},code=compute_${portable})
endif()
list(TRANSFORM nybble_portable_code REPLACE "compute_1[0-9][0-9](,|$)" "compute_90\\1")
list(REMOVE_DUPLICATES nybble_portable_code)
