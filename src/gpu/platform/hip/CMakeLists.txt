# CMake's own HIP language needs a ROCm installation, so clang is called directly.
list(TRANSFORM NYBBLE_HIP_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
set(flags -x hip -std=c++20 -O2 -DNDEBUG -fPIC -fvisibility=hidden -ffp-contract=off ${architectures}
  -mcode-object-version=5 -nogpuinc -nogpulib -Wall -Wextra -Wno-missing-field-initializers
  $<$<BOOL:${NYBBLE_WERROR}>:-Werror> -DNYBBLE_PLATFORM_HIP -include gpu/platform/hip/prelude.hpp
  "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src")

function(nybble_hip_object name)
  nybble_joined(source ${name}.hip ${ARGN})
  set(stem "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  add_custom_command(OUTPUT "${stem}.o" DEPENDS "${source}" DEPFILE "${stem}.d"
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} "${NYBBLE_HIP_COMPILER}" ${flags}
      -MD -MF "${stem}.d" -c "${source}" -o "${stem}.o"
    COMMENT "Building HIP object ${name}.o" COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(nybble_hip PRIVATE "${stem}.o")
  target_sources(nybble_internal PRIVATE "${stem}.o")
  set_source_files_properties("${stem}.o" TARGET_DIRECTORY nybble_internal PROPERTIES GENERATED ON)
endfunction()

add_library(nybble_hip OBJECT ${nybble_gpu_host_sources} library.cpp runtime.cpp)
target_link_libraries(nybble_hip PRIVATE nybble_settings)
target_compile_definitions(nybble_hip PRIVATE NYBBLE_PLATFORM_HIP)
list(JOIN NYBBLE_HIP_TARGETS "\", \"" target_names)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_HIP_TARGETS="${target_names}")

nybble_hip_object(portable_kernels ${nybble_portable_kernels})
nybble_hip_object(matrix_kernels ${nybble_matrix_kernels})

add_dependencies(nybble_internal nybble_hip)
target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:nybble_hip>)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/ops/info.cpp TARGET_DIRECTORY nybble_internal
  APPEND PROPERTY COMPILE_DEFINITIONS NYBBLE_WITH_HIP)
target_link_libraries(nybble_internal PUBLIC ${CMAKE_DL_LIBS})
