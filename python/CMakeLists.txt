# Leaves an importable package in <build>/python. `pip install` takes the `python` component.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# CMake learned of the stable ABI in 3.26. On Linux, an extension needs nothing more for it than for any ABI.
if(NOT TARGET Python::SABIModule AND CMAKE_VERSION VERSION_LESS 3.26)
  add_library(Python::SABIModule ALIAS Python::Module)
endif()

nanobind_add_module(nybble_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/blocks.cpp
  binding/calibration.cpp
  binding/checkpoint.cpp
  binding/formats.cpp
  binding/module.cpp
  binding/quantized.cpp
  binding/slicing.cpp
  binding/torch.cpp
  binding/training.cpp)
target_link_libraries(nybble_python PRIVATE nybble_internal)
# Another copy of nybble or of the CUDA runtime in the process must not see this one.
target_link_options(nybble_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
if(WIN32)
  target_link_options(nybble_python PRIVATE -static)  # It must load without MinGW's DLLs.
endif()
set_target_properties(nybble_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY nybble)

file(GLOB_RECURSE sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS
  nybble/*.py nybble/*.pyi nybble/py.typed)
foreach(source IN LISTS sources)
  add_custom_command(OUTPUT ${source} DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/${source}"
    COMMAND "${CMAKE_COMMAND}" -E copy "${CMAKE_CURRENT_SOURCE_DIR}/${source}" ${source})
  list(APPEND copies "${CMAKE_CURRENT_BINARY_DIR}/${source}")
endforeach()
add_custom_target(nybble_python_sources DEPENDS ${copies})
add_dependencies(nybble_python nybble_python_sources)

# The command looks for these beside itself. Installing a wheel points their first lines at the right Python.
if(NOT NYBBLE_SCRIPT_PYTHON)  # A cross build names its target's.
  set(NYBBLE_SCRIPT_PYTHON "${Python_EXECUTABLE}")
endif()
set(scripts nybble-download nybble-torch)
foreach(name IN LISTS scripts)
  file(READ ${name} script)
  string(REPLACE "/usr/bin/env python3" "${NYBBLE_SCRIPT_PYTHON}" script "${script}")
  file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/${name}" CONTENT "${script}"
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})

if(SKBUILD)
  install(PROGRAMS ${scripts} DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
  install(TARGETS nybble_python LIBRARY DESTINATION nybble COMPONENT python)
  install(FILES ${NYBBLE_NOTICES} DESTINATION "${SKBUILD_METADATA_DIR}/licenses" COMPONENT python)
endif()
