target_sources(nybble_internal PRIVATE backend.cpp)
