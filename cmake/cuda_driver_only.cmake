# The CUDA back end without CUDA's runtime. nvcc makes only the device code, which is the same bytes for every
# system, so a cross build uses the toolkit of the machine that builds. The C++ compiler makes the host code of
# the same sources. src/gpu/platform/cuda/driver_only/ joins the two.
find_program(NYBBLE_NVCC NAMES $ENV{CUDACXX} nvcc REQUIRED NO_CMAKE_FIND_ROOT_PATH)
file(REAL_PATH "${NYBBLE_NVCC}" nybble_toolkit)
cmake_path(GET nybble_toolkit PARENT_PATH nybble_toolkit)
cmake_path(GET nybble_toolkit PARENT_PATH nybble_toolkit)
find_path(NYBBLE_CUDA_HEADERS cuda.h REQUIRED NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
  PATHS "${nybble_toolkit}/targets/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux/include" "${nybble_toolkit}/include")
execute_process(COMMAND "${NYBBLE_NVCC}" --version OUTPUT_VARIABLE CUDAToolkit_VERSION)
string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" CUDAToolkit_VERSION "${CUDAToolkit_VERSION}")
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "nybble needs CUDA 12.8 or later, but ${NYBBLE_NVCC} is ${CUDAToolkit_VERSION}")
endif()

set(nybble_driver_only "${PROJECT_SOURCE_DIR}/src/gpu/platform/cuda/driver_only")
target_sources(nybble_internal PRIVATE "${nybble_driver_only}/kernels.cpp" "${nybble_driver_only}/runtime_calls.cpp")
target_include_directories(nybble_internal SYSTEM PRIVATE "${NYBBLE_CUDA_HEADERS}")

# Makes the object library `name` of one source, which nvcc compiles with the remaining arguments.
function(nybble_cuda_object name source)
  set(stem "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  # --fatbin overrides -c, without which ccache takes this for a link.
  add_custom_command(OUTPUT "${stem}.fatbin" "${stem}.bytes" DEPENDS "${source}" DEPFILE "${stem}.d"
    COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} "${NYBBLE_NVCC}" -c --fatbin -std=c++20 -O3 -DNDEBUG ${ARGN}
      "-D$<JOIN:$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>,;-D>"
      "-I$<JOIN:$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>,;-I>"
      -MD -MF "${stem}.d" "${source}" -o "${stem}.fatbin"
    COMMAND "${nybble_toolkit}/bin/bin2c" --const --static --type longlong --name nybble_device_code
      "${stem}.fatbin" > "${stem}.bytes"
    COMMENT "Building device code ${name}.fatbin" COMMAND_EXPAND_LISTS VERBATIM)
  nybble_joined(host ${name}.cpp ${name}.bytes "${nybble_driver_only}/prelude.hpp" "${source}")
  add_library(${name} OBJECT "${host}" "${stem}.bytes")
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # The linter reads these as CUDA.
  target_compile_options(${name} PRIVATE -w -isystem "${NYBBLE_CUDA_HEADERS}")
  set_property(GLOBAL APPEND PROPERTY NYBBLE_DEVICE_CODE "${stem}.fatbin")
endfunction()
