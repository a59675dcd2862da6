# The back end for AMD's GPUs. It needs clang and lld to build, and ROCm only to run.
find_program(NYBBLE_HIP_COMPILER NAMES clang++-22 amdclang++ PATHS /opt/rocm/bin
  DOC "The clang that compiles the kernels for AMD's GPUs")

if(NYBBLE_HIP_COMPILER AND EXISTS /dev/kfd)  # the device of AMD's compute driver
  option(NYBBLE_HIP "Build the HIP back end" ON)
else()
  option(NYBBLE_HIP "Build the HIP back end" OFF)
endif()
set(NYBBLE_HIP_TARGETS gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1201 CACHE STRING "AMD architectures")

if(NYBBLE_HIP AND NOT NYBBLE_HIP_COMPILER)
  message(FATAL_ERROR "NYBBLE_HIP needs clang 22 and lld: run `scripts/setup hip`, or set NYBBLE_HIP_COMPILER")
endif()
