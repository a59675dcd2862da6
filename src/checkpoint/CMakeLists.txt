# These files spend no time running and much on parsing JSON's templates, so they compile as one, lightly.
add_library(nybble_checkpoint OBJECT
  commands/calibrated.cpp
  commands/convert.cpp
  commands/delivery.cpp
  commands/inspect.cpp
  commands/output.cpp
  commands/quantize_model.cpp
  commands/recipe.cpp
  commands/report.cpp
  dialect.cpp
  dialects/awq.cpp
  dialects/bitsandbytes.cpp
  dialects/blocks.cpp
  dialects/comfyui.cpp
  dialects/common.cpp
  dialects/compressed_integers.cpp
  dialects/compressed_tensors.cpp
  dialects/deepseek.cpp
  dialects/fbgemm.cpp
  dialects/gpt_oss.cpp
  dialects/gptq.cpp
  dialects/integers.cpp
  dialects/modelopt.cpp
  dialects/patterns.cpp
  dialects/quark.cpp
  dialects/quark_config.cpp
  dialects/qweight.cpp
  dialects/qweight_config.cpp
  files/file.cpp
  files/folder.cpp
  files/json.cpp
  files/pipeline.cpp
  files/privacy.cpp
  files/python_source.cpp
  files/replacing.cpp
  files/safetensors.cpp
  files/side_files.cpp
  files/staging.cpp
  inputs.cpp
  leftovers.cpp
  model.cpp
  readers.cpp
  schemes.cpp
  store.cpp)
set_target_properties(nybble_checkpoint PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
target_compile_options(nybble_checkpoint PRIVATE -Og)
target_link_libraries(nybble_checkpoint PRIVATE nybble_settings nlohmann_json::nlohmann_json)

target_sources(nybble_internal PRIVATE commands/chunks.cpp dialects/words.cpp health.cpp views.cpp
  $<TARGET_OBJECTS:nybble_checkpoint>)
target_link_libraries(nybble_internal PUBLIC nlohmann_json::nlohmann_json)
