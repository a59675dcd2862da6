# The CUDA back end without CUDA's runtime, against a mock of the driver that knows what nvcc really compiled.
find_program(NYBBLE_TEST_CUOBJDUMP cuobjdump HINTS "${PROJECT_SOURCE_DIR}/.cuda-tools/bin" "${nybble_toolkit}/bin"
  NO_CMAKE_FIND_ROOT_PATH)

add_library(nybble_mock_driver SHARED mock_driver.cpp)
target_include_directories(nybble_mock_driver SYSTEM PRIVATE "${NYBBLE_CUDA_HEADERS}")
set_target_properties(nybble_mock_driver PROPERTIES CXX_VISIBILITY_PRESET default)
if(WIN32)
  set_target_properties(nybble_mock_driver PROPERTIES PREFIX "" OUTPUT_NAME nvcuda)
else()
  set_target_properties(nybble_mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
endif()

add_executable(nybble_driver_tests driver_test.cpp)
target_include_directories(nybble_driver_tests SYSTEM PRIVATE "${NYBBLE_CUDA_HEADERS}")
# Linking the mock loads it, so the library finds that one and no real driver.
target_link_libraries(nybble_driver_tests PRIVATE nybble_internal nybble_mock_driver GTest::gtest_main)

get_property(device_code GLOBAL PROPERTY NYBBLE_DEVICE_CODE)
add_test(NAME driver_kernel_list
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/list-kernels" "${NYBBLE_TEST_CUOBJDUMP}" kernels.txt ${device_code})
add_test(NAME driver_only COMMAND nybble_driver_tests)
set_tests_properties(driver_kernel_list PROPERTIES FIXTURES_SETUP kernel_list)
set_tests_properties(driver_only PROPERTIES FIXTURES_REQUIRED kernel_list)
set_tests_properties(driver_kernel_list driver_only PROPERTIES LABELS targets)
