# Multiply kernels are compiled once for each Decoding, so that they build in parallel.
function(nybble_gpu_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(${name} PRIVATE nybble_settings)
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr --fmad=false -Xcompiler=-ffp-contract=off
    -Xfatbin=-compress-all)
  target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

nybble_gpu_objects(nybble_gpu "${nybble_cuda_architectures}"
  copy.cu cuda/runtime.cu dequantize.cu gemm.cu gemm_mma.cu linear_fma.cu pack.cu quantize.cu tensor_scales.cu)
target_compile_definitions(nybble_gpu PRIVATE NYBBLE_WITH_MMA)
list(TRANSFORM nybble_cuda_targets PREPEND "sm_" OUTPUT_VARIABLE target_names)
list(JOIN target_names " " target_names)
set_source_files_properties(cuda/runtime.cu PROPERTIES COMPILE_DEFINITIONS NYBBLE_CUDA_TARGETS="${target_names}")

foreach(decoding Nvfp4 Mxfp4 Mxfp8 Fp8 CodeBook)
  nybble_gpu_objects(nybble_mma_${decoding} "${nybble_cuda_architectures}" linear_mma.cu linear_skinny.cu)
  target_compile_definitions(nybble_mma_${decoding} PRIVATE NYBBLE_DECODING=k${decoding})
  if("90a" IN_LIST nybble_cuda_targets)
    nybble_gpu_objects(nybble_wgmma_${decoding} 90a-real hopper/linear_wgmma.cu)
    target_compile_definitions(nybble_wgmma_${decoding} PRIVATE NYBBLE_DECODING=k${decoding})
  endif()
endforeach()
if("90a" IN_LIST nybble_cuda_targets)
  nybble_gpu_objects(nybble_hopper 90a-real hopper/tensor_map.cu)
  target_compile_definitions(nybble_internal PRIVATE NYBBLE_WITH_HOPPER)
endif()

target_sources(nybble_internal PRIVATE backend.cpp decode_constants.cpp linear.cpp selection.cpp)
target_compile_definitions(nybble_internal PRIVATE NYBBLE_WITH_CUDA NYBBLE_WITH_MMA)
target_link_libraries(nybble_internal PUBLIC CUDA::cudart_static)
