set(sources
  dialect.cpp
  dialects/bitsandbytes.cpp
  dialects/common.cpp
  dialects/compressed_tensors.cpp
  dialects/deepseek.cpp
  dialects/gpt_oss.cpp
  dialects/modelopt.cpp
  file.cpp
  folder.cpp
  json.cpp
  model.cpp
  roles.cpp
  safetensors.cpp
  store.cpp
  views.cpp)
target_sources(nybble_internal PRIVATE ${sources})
target_link_libraries(nybble_internal PUBLIC nlohmann_json::nlohmann_json)
# No time is spent in these files, and their JSON templates are slow to optimize.
set_source_files_properties(${sources} TARGET_DIRECTORY nybble_internal PROPERTIES COMPILE_OPTIONS -Og)
