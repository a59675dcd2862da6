set(sources
  file.cpp
  json.cpp
  safetensors.cpp)
target_sources(nybble_internal PRIVATE ${sources})
target_link_libraries(nybble_internal PUBLIC nlohmann_json::nlohmann_json)
# No time is spent in these files, and their JSON templates are slow to optimize.
set_source_files_properties(${sources} TARGET_DIRECTORY nybble_internal PROPERTIES COMPILE_OPTIONS -Og)
