add_executable(checkpoint_fuzzer checkpoint_fuzzer.cpp)
target_link_libraries(checkpoint_fuzzer PRIVATE nybble_internal)
target_link_options(checkpoint_fuzzer PRIVATE -fsanitize=fuzzer)

# No input reaches the encoders or the multiplies, which take minutes to compile under the sanitizers.
set_source_files_properties(../../src/cpu/kernels/encode.cpp ../../src/cpu/kernels/multiply.cpp
  DIRECTORY ../../src/cpu PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O0;-g0")
