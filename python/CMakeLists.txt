# The extension snell._core. Outside a wheel it is put beside the package's sources, with its stub
# and the worker, so that PYTHONPATH=python is all that an import needs.
find_package(Python 3.10 QUIET
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "Snell needs Python's headers: sudo apt-get install python3-dev")
  endif()
  message(STATUS "Skipping the Python package: -D Python_EXECUTABLE names no Python with nanobind")
  return()
endif()

set(package ${CMAKE_CURRENT_SOURCE_DIR}/snell)
if(SKBUILD)
  set(package ${CMAKE_CURRENT_BINARY_DIR})
endif()

file(GLOB sources CONFIGURE_DEPENDS ext/*.cpp)
nanobind_add_module(python_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
set_target_properties(python_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(python_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(python_core PRIVATE snell::autograd fmt::fmt)
target_link_options(python_core PRIVATE LINKER:--exclude-libs,ALL)
target_compile_options(python_core PRIVATE -O1)
set_source_files_properties(ext/module.cpp PROPERTIES
  COMPILE_DEFINITIONS SNELL_VERSION="${PROJECT_VERSION}")
snell_settings(python_core)

nanobind_add_stub(python_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
  DEPENDS python_core INCLUDE_PRIVATE)
add_custom_target(python ALL
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:snell-worker> ${package})
add_dependencies(python python_stub snell-worker)

if(SKBUILD)
  install(TARGETS python_core snell snell-worker DESTINATION snell COMPONENT python)
  install(FILES ${package}/_core.pyi DESTINATION snell COMPONENT python)
else()
  # PyTorch finds a backend through the metadata of a distribution.
  file(WRITE ${package}.dist-info/METADATA "Name: snell\nVersion: ${PROJECT_VERSION}\n")
  file(WRITE ${package}.dist-info/entry_points.txt
    "[torch_dynamo_backends]\nsnell = snell._torch.backend:backend\n")
endif()
