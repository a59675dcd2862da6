macro(nybble_gpu_sources name)
  set(${name} ${ARGN})
  list(TRANSFORM ${name} PREPEND ${PROJECT_SOURCE_DIR}/src/gpu/)
endmacro()

# Writes `file` into the build folder, as a source that includes the rest. A compiler reads the headers once for
# every target, so kernels build sooner in few files.
function(nybble_joined out file)
  string(REPLACE "${PROJECT_SOURCE_DIR}/src/" "" ARGN "${ARGN}")
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  list(JOIN includes "" includes)
  file(CONFIGURE OUTPUT ${file} CONTENT "${includes}")
  set(${out} "${CMAKE_CURRENT_BINARY_DIR}/${file}" PARENT_SCOPE)
endfunction()

# What every platform builds: CUDA, HIP and the simulators.
nybble_gpu_sources(nybble_portable_kernels
  convert/dequantize.cu convert/integers.cu convert/quantize.cu convert/round_codes.cu convert/tensor_scales.cu
  blocks.cu copy.cu gather.cu gemm/gemm.cu linear/inputs.cu linear/kernels/fma.cu linear/odd_rows.cu
  linear/sum_splits.cu packed/pack.cu training/calibration.cu training/gradient_fma.cu training/look_up.cu
  training/optimizer.cu)
nybble_gpu_sources(nybble_gpu_host_sources
  backend.cpp linear/linear.cpp linear/slow_paths.cpp linear/table.cpp packed/rescaling.cpp packed/survey.cpp
  targets.cpp training/input_gradient.cpp training/training.cpp)

# NVIDIA's tensor-core multiplies. Each is compiled once for each Decoding, so that they build in parallel.
set(nybble_decodings Nvfp4 Mxfp4 Mxfp8 Fp8 CodeBook Int4 AsymmetricInt4 Int8)
nybble_gpu_sources(nybble_mma_kernels linear/kernels/mma.cu linear/kernels/skinny.cu linear/kernels/stream.cu)
nybble_gpu_sources(nybble_wgmma_kernels linear/kernels/wgmma.cu)
# The same, for the Decodings that take 8-bit activations.
set(nybble_byte_decodings Nvfp4 Mxfp4 Fp8 Int4 Int8)
nybble_gpu_sources(nybble_rounded_mma_kernels linear/kernels/mma_rounded.cu)
nybble_gpu_sources(nybble_rounded_wgmma_kernels linear/kernels/wgmma_rounded.cu)

# What HIP and its simulators add.
nybble_gpu_sources(nybble_matrix_kernels gemm/gemm_matrix.hip linear/kernels/matrix.hip training/gradient_matrix.hip)
