add_executable(nybble_cli
  bench.cpp bench_gemm.cpp checking.cpp hub.cpp info.cpp main.cpp pytorch.cpp report.cpp selftest.cpp
  terminal.cpp)
set_target_properties(nybble_cli PROPERTIES
  OUTPUT_NAME nybble RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}"
  UNITY_BUILD ON UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
# The library does the work. Here, optimizing would only lengthen the build.
target_compile_options(nybble_cli PRIVATE -Og)
target_link_libraries(nybble_cli PRIVATE nybble_checks CLI11::CLI11)

if(WIN32)
  target_link_options(nybble_cli PRIVATE -static)  # It must run without MinGW's DLLs.
elseif(SKBUILD)
  # A wheel's command cannot count on the system for OpenMP.
  target_link_options(nybble_cli PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:LINKER:--whole-archive,-l:libgomp.a,--no-whole-archive,--as-needed>")
endif()

if(SKBUILD)
  install(TARGETS nybble_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
else()
  install(TARGETS nybble_cli)
endif()
