# Only the kernels need Intel's compiler. It takes the standard library of the project's own, and is told to
# round as the other devices do, which by default it does not.
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
cmake_path(GET libgcc PARENT_PATH gcc_folder)
set(flags -fsycl "--gcc-install-dir=${gcc_folder}" -O2 -fPIC
  -fno-fast-math -ffp-contract=off -fdenormal-fp-math=ieee -foffload-fp32-prec-div -foffload-fp32-prec-sqrt
  -fno-sycl-instrument-device-code -no-intel-lib)

# As one file, because SYCL's headers take longer to read than most of the kernels.
nybble_joined(joined kernels.cpp ${nybble_portable_kernels} "${CMAKE_CURRENT_SOURCE_DIR}/probe.cpp")
set(stem "${CMAKE_CURRENT_BINARY_DIR}/kernels")
add_custom_command(OUTPUT "${stem}.unlinked.o" DEPENDS "${joined}" DEPFILE "${stem}.d"
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} "${NYBBLE_SYCL_COMPILER}" ${flags} -std=c++20 -DNDEBUG -fvisibility=hidden
    -fno-sycl-id-queries-fit-in-int -Wall -Wextra -Wno-missing-field-initializers
    $<$<BOOL:${NYBBLE_WERROR}>:-Werror> -DNYBBLE_PLATFORM_SYCL
    "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src"
    -MD -MF "${stem}.d" -c "${joined}" -o "${stem}.unlinked.o"
  COMMENT "Building SYCL object kernels.unlinked.o" COMMAND_EXPAND_LISTS VERBATIM)

# The result is an ordinary object that holds SPIR-V. Each kernel is a module of its own, so that a driver
# compiles only those that are used.
add_custom_command(OUTPUT "${stem}.o" DEPENDS "${stem}.unlinked.o"
  COMMAND "${NYBBLE_SYCL_COMPILER}" ${flags} -fsycl-device-code-split=per_kernel
    -r "${stem}.unlinked.o" -o "${stem}.o"
  COMMENT "Linking SYCL object kernels.o" VERBATIM)

add_library(nybble_sycl OBJECT ${nybble_gpu_host_sources} runtime.cpp "${stem}.o")
target_link_libraries(nybble_sycl PRIVATE nybble_settings nybble_sycl_runtime)
target_compile_definitions(nybble_sycl PRIVATE NYBBLE_PLATFORM_SYCL)

add_dependencies(nybble_internal nybble_sycl)
target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:nybble_sycl> "${stem}.o")
set_source_files_properties("${stem}.o" TARGET_DIRECTORY nybble_internal PROPERTIES GENERATED ON)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/ops/info.cpp TARGET_DIRECTORY nybble_internal
  APPEND PROPERTY COMPILE_DEFINITIONS NYBBLE_WITH_SYCL)
target_link_libraries(nybble_internal INTERFACE $<LINK_ONLY:nybble_sycl_runtime>)
