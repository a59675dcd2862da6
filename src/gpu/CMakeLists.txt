# Compiles SOURCES, as one file, to CODE, which is a list of nvcc's options.
function(nybble_gpu_object name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "CODE;SOURCES;DEFINITIONS")
  nybble_joined(source ${name}.cu ${arg_SOURCES})
  # 177 is an unused name, such as the constants of a kernel that does not suit the target.
  nybble_cuda_object(nybble_${name} "${source}" ${arg_CODE} --diag-suppress=177 --expt-relaxed-constexpr
    --fmad=false -Xcompiler=-ffp-contract=off -Xfatbin=-compress-all)
  target_link_libraries(nybble_${name} PRIVATE nybble_settings)
  target_compile_definitions(nybble_${name} PRIVATE ${arg_DEFINITIONS})
  target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:nybble_${name}>)
endfunction()

# The same, once for each of the decodings.
function(nybble_gpu_objects name decodings)
  foreach(decoding IN LISTS decodings)
    nybble_gpu_object(${name}_${decoding} ${ARGN} DEFINITIONS NYBBLE_DECODING=k${decoding})
  endforeach()
endfunction()

# Each file's code is compressed by itself, and the decodings have much in common. The one file takes minutes,
# so it comes first.
option(NYBBLE_CUDA_SMALL "Make the kernels smaller, and build them on fewer cores" OFF)
if(NYBBLE_CUDA_SMALL)
  nybble_gpu_object(mma CODE ${nybble_portable_code} SOURCES ${nybble_mma_kernels})
else()
  nybble_gpu_objects(mma "${nybble_decodings}" CODE ${nybble_portable_code} SOURCES ${nybble_mma_kernels})
endif()

set(features NYBBLE_WITH_MMA)
if("90a" IN_LIST nybble_cuda_targets)
  list(APPEND features NYBBLE_WITH_HOPPER)
  nybble_exact_code(hopper 90a)
  nybble_gpu_objects(wgmma "${nybble_decodings}" CODE ${hopper} SOURCES ${nybble_wgmma_kernels})
  nybble_gpu_objects(wgmma_rounded "${nybble_byte_decodings}" CODE ${hopper}
    SOURCES ${nybble_rounded_wgmma_kernels})
  nybble_gpu_object(hopper CODE ${hopper} SOURCES gpu/gemm/gemm_wgmma.cu gpu/hopper/tensor_map.cu)
  target_sources(nybble_internal PRIVATE linear/wgmma/plan.cpp)
endif()

# In a few files of like size.
set(rest ${nybble_portable_kernels})
foreach(folder convert linear training)
  set(sources ${rest})
  list(FILTER sources INCLUDE REGEX "/src/gpu/${folder}/")
  list(REMOVE_ITEM rest ${sources})
  nybble_gpu_object(${folder} CODE ${nybble_portable_code} SOURCES ${sources})
endforeach()
nybble_gpu_object(rest CODE ${nybble_portable_code} SOURCES ${rest} gpu/gemm/gemm_mma.cu DEFINITIONS ${features})
nybble_gpu_object(gradient CODE ${nybble_portable_code} SOURCES gpu/training/gradient_mma.cu)

# Ada runs Ampere's code, which lacks its FP8 instructions.
set(byte_code ${nybble_portable_code})
if(nybble_cuda_targets MATCHES "(^|;)8[0-8]" AND NOT "89" IN_LIST nybble_cuda_targets)
  nybble_exact_code(ada 89)
  list(APPEND byte_code ${ada})
endif()
nybble_gpu_object(rounding CODE ${byte_code} SOURCES gpu/linear/rounding.cu)
nybble_gpu_objects(mma_rounded "${nybble_byte_decodings}" CODE ${byte_code} SOURCES ${nybble_rounded_mma_kernels})

include(blackwell/targets.cmake)
set(target_names ${nybble_cuda_targets} ${nybble_blackwell_targets})
list(REMOVE_DUPLICATES target_names)
list(JOIN target_names " sm_" target_names)
nybble_gpu_object(runtime CODE ${nybble_portable_code} SOURCES gpu/platform/cuda/runtime.cu
  DEFINITIONS NYBBLE_CUDA_TARGETS="sm_${target_names}")

target_sources(nybble_internal PRIVATE ${nybble_gpu_host_sources} blackwell/opt_in.cpp)
target_compile_definitions(nybble_internal PRIVATE NYBBLE_WITH_CUDA ${features})
