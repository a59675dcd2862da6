# nybble/device/tcgen05.hpp: its constants on the host, and its instructions through nvcc. tests/sim runs them.
add_executable(nybble_tcgen05_tests descriptors_test.cpp)
target_compile_options(nybble_tcgen05_tests PRIVATE -O0)
target_link_libraries(nybble_tcgen05_tests PRIVATE nybble_settings nlohmann_json::nlohmann_json GTest::gtest_main)
add_test(NAME tcgen05_descriptors COMMAND nybble_tcgen05_tests --gtest_filter=Descriptors.*)
add_test(NAME tcgen05_vectors COMMAND nybble_tcgen05_tests --gtest_filter=Vectors.*)
set_tests_properties(tcgen05_vectors PROPERTIES SKIP_REGULAR_EXPRESSION "is not set")

find_package(Python3 3.10 COMPONENTS Interpreter)

function(nybble_test_tcgen05 script target nvcc)
  add_test(NAME tcgen05_${script}_${target}
    COMMAND "${Python3_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/${script}.py" "${nvcc}" ${target})
  set_tests_properties(tcgen05_${script}_${target} PROPERTIES LABELS targets SKIP_RETURN_CODE 77)
  if(NOT Python3_FOUND)
    set_tests_properties(tcgen05_${script}_${target} PROPERTIES DISABLED ON)
  endif()
endfunction()

foreach(target sm_100a sm_100f sm_103a sm_103f sm_110a sm_110f)
  nybble_test_tcgen05(wrappers ${target} "${NYBBLE_TEST_NVCC}")
endforeach()
foreach(target sm_101a sm_101f)
  nybble_test_tcgen05(wrappers ${target} "${NYBBLE_TEST_NVCC_12}")
endforeach()
foreach(target sm_100a sm_100 sm_103a sm_110f sm_120a)
  nybble_test_tcgen05(refusals ${target} "${NYBBLE_TEST_NVCC}")
endforeach()
nybble_test_tcgen05(manual sm_100a "${NYBBLE_TEST_NVCC}")
