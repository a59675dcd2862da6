# Checks against the scalar reference, for `nybble selftest` and the tests. The installed library leaves them out.
add_library(nybble_checks STATIC difference.cpp estimates.cpp product.cpp rounded.cpp samples.cpp selftest.cpp)
target_link_libraries(nybble_checks PUBLIC nybble_internal)
set_source_files_properties(selftest.cpp PROPERTIES COMPILE_OPTIONS -Og)
# g++ 12 for aarch64 crashes when it vectorizes these ordered sums.
set_source_files_properties(product.cpp PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize)
