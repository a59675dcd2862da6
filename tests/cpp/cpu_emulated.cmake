# The multiply kernels of AVX-512 and AMX, over scalar stand-ins for their instructions.
add_executable(nybble_cpu_emulated cpu_emulated_sets.cpp)
target_link_libraries(nybble_cpu_emulated PRIVATE nybble_cpu_tests nybble_device_tests nybble_test_support)

function(nybble_emulate isa)
  set(target nybble_cpu_emulated_${isa})
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/kernels/multiply.cpp)
  target_link_libraries(${target} PRIVATE nybble_settings)
  target_include_directories(${target} PRIVATE .)
  target_compile_definitions(${target} PRIVATE
    NYBBLE_ISA=emulated_${isa} NYBBLE_ISA_HEADER="cpu_emulated_simd.hpp" ${ARGN})
  target_compile_options(${target} PRIVATE -Og -Wno-psabi)
  # The linter already reads this source once for each real set.
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(nybble_cpu_emulated PRIVATE ${target})
endfunction()

nybble_emulate(avx512)
nybble_emulate(avx512_bf16 NYBBLE_ISA_DOTS_PAIRS)
nybble_emulate(amx NYBBLE_ISA_DOTS_PAIRS NYBBLE_ISA_HAS_MATRIX_UNIT)

add_test(NAME cpu_emulated COMMAND nybble_cpu_emulated --gtest_brief=1
  --gtest_filter=Cpu/Multiply.Smoke*:Cpu/Multiply.EveryFormatAndType*:Cpu/Host.Subnormal*:Cpu/Host.Wild*:Cpu/HostSelection.O*:Cpu/HostSelection.Experts*)
set_tests_properties(cpu_emulated PROPERTIES LABELS sim)
