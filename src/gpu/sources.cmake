# What every platform builds: CUDA, HIP and the simulators.
set(nybble_portable_kernels copy.cu dequantize.cu gemm.cu linear_fma.cu pack.cu quantize.cu tensor_scales.cu)
set(nybble_gpu_host_sources backend.cpp decode_constants.cpp linear.cpp selection.cpp targets.cpp)
list(TRANSFORM nybble_portable_kernels PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
list(TRANSFORM nybble_gpu_host_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

# What HIP and its simulators add.
set(nybble_matrix_kernels hip/gemm_matrix.hip hip/linear_matrix.hip)
list(TRANSFORM nybble_matrix_kernels PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
