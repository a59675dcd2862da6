# These files spend no time running, so they are optimized lightly.
add_library(nybble_models OBJECT choice.cpp families.cpp loaded_names.cpp roles.cpp scales.cpp)
target_compile_options(nybble_models PRIVATE -Og)
target_link_libraries(nybble_models PRIVATE nybble_settings nlohmann_json::nlohmann_json)

target_sources(nybble_internal PRIVATE $<TARGET_OBJECTS:nybble_models>)
