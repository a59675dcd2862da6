target_sources(nybble_internal PRIVATE
  backend.cpp batch.cpp blocks.cpp copy.cpp gemm.cpp instruction_sets.cpp integers.cpp linear.cpp quantize.cpp
  selection.cpp threads.cpp tiles.cpp training.cpp)
# A gate becomes vector code only with this, which changes no result.
set_source_files_properties(blocks.cpp TARGET_DIRECTORY nybble_internal PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

# Loops over the formats' scalar functions become vector code only with these. None changes a result.
set(nybble_vectorizing -fno-trapping-math $<$<NOT:$<CONFIG:Debug>>:-O3> CACHE INTERNAL "")

add_library(nybble_cpu_training OBJECT calibration.cpp optimizer.cpp)
target_link_libraries(nybble_cpu_training PRIVATE nybble_settings)
target_compile_options(nybble_cpu_training PRIVATE ${nybble_vectorizing} -fno-math-errno)
target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:nybble_cpu_training>)

# Compiles SOURCES for one instruction set. No flag here may widen the target: simd/target.hpp says why.
function(nybble_cpu_kernels isa)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER" "SOURCES;DEFINITIONS")
  add_library(nybble_cpu_${isa} OBJECT ${arg_SOURCES})
  target_link_libraries(nybble_cpu_${isa} PRIVATE nybble_settings)
  target_compile_definitions(nybble_cpu_${isa} PRIVATE
    NYBBLE_ISA=${isa} NYBBLE_ISA_HEADER="cpu/simd/${arg_HEADER}" ${arg_DEFINITIONS})
  target_compile_options(nybble_cpu_${isa} PRIVATE ${nybble_vectorizing})
  target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:nybble_cpu_${isa}>)
endfunction()

set(kernels kernels/convert.cpp kernels/encode.cpp kernels/multiply.cpp)
nybble_cpu_kernels(portable HEADER portable.hpp SOURCES ${kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  nybble_cpu_kernels(avx2 HEADER avx2.hpp SOURCES ${kernels} kernels/fixed_point.cpp)
  nybble_cpu_kernels(avx512 HEADER avx512.hpp SOURCES ${kernels})
  nybble_cpu_kernels(avx512_bf16 HEADER avx512.hpp SOURCES kernels/multiply.cpp DEFINITIONS NYBBLE_ISA_DOTS_PAIRS)
  nybble_cpu_kernels(amx HEADER amx.hpp SOURCES kernels/multiply.cpp DEFINITIONS NYBBLE_ISA_DOTS_PAIRS)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  nybble_cpu_kernels(neon HEADER neon.hpp SOURCES ${kernels})
  nybble_cpu_kernels(neon_dot HEADER neon.hpp SOURCES kernels/byte_dots.cpp DEFINITIONS NYBBLE_ISA_DOTS_BYTES)
  nybble_cpu_kernels(neon_bf16 HEADER neon.hpp SOURCES kernels/multiply.cpp DEFINITIONS NYBBLE_ISA_DOTS_PAIRS)
endif()
