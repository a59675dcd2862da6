# The back end for Intel's GPUs. It is never on by itself, because the library then needs SYCL's runtime to load.
option(NYBBLE_SYCL "Build the SYCL back end" OFF)
if(NOT NYBBLE_SYCL)
  return()
endif()

find_program(NYBBLE_SYCL_COMPILER icpx PATHS "${PROJECT_SOURCE_DIR}/.sycl/bin"
  DOC "The compiler of oneAPI, for the kernels of Intel's GPUs")
if(NOT NYBBLE_SYCL_COMPILER)
  message(FATAL_ERROR "NYBBLE_SYCL needs oneAPI's icpx: run `scripts/setup sycl`, or set NYBBLE_SYCL_COMPILER")
endif()

cmake_path(GET NYBBLE_SYCL_COMPILER PARENT_PATH sycl_root)
cmake_path(GET sycl_root PARENT_PATH sycl_root)
add_library(nybble_sycl_runtime INTERFACE)
target_include_directories(nybble_sycl_runtime SYSTEM INTERFACE "${sycl_root}/include")
# As flags, so that installed programs also find the runtime, which lies on no system's search path.
target_link_libraries(nybble_sycl_runtime INTERFACE
  "-Wl,'${sycl_root}/lib/libsycl.so',-rpath,'${sycl_root}/lib'")
