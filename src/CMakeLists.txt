# The preludes of generated code are built in as strings.
foreach(prelude scalar simd nvidia threads bytes hopper ampere mma rings streams chains glsl glsl_floats
        glsl_matrices)
  set(file ${CMAKE_CURRENT_SOURCE_DIR}/backends/prelude/${prelude}.inc)
  file(READ ${file} ${prelude}_text)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
configure_file(backends/prelude/preludes.cpp.in preludes.cpp @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(SNELL_VULKAN_HEADERS)
  list(FILTER sources EXCLUDE REGEX /vulkan/unbuilt.cpp$)
else()
  list(FILTER sources EXCLUDE REGEX "/backends/vulkan/[a-z_]+.cpp$")
  list(APPEND sources backends/vulkan/unbuilt.cpp)
endif()
snell_library(core ${sources} ${CMAKE_CURRENT_BINARY_DIR}/preludes.cpp)
target_include_directories(snell_core PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
if(SNELL_VULKAN_HEADERS)
  target_include_directories(snell_core SYSTEM PRIVATE ${SNELL_VULKAN_HEADERS})
endif()
target_link_libraries(snell_core PRIVATE
  fmt::fmt PkgConfig::xxhash SQLite::SQLite3 Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(search/worker.cpp PROPERTIES
  COMPILE_DEFINITIONS SNELL_INSTALLED_PROGRAMS="${CMAKE_INSTALL_FULL_BINDIR}")
# An installation may be moved, so only a program that is built with it knows where the worker is.
cmake_path(APPEND installed_worker "$<INSTALL_PREFIX>" "${CMAKE_INSTALL_BINDIR}" snell-worker)
target_compile_definitions(snell_core INTERFACE
  "$<INSTALL_INTERFACE:SNELL_INSTALLED_WORKER=\"${installed_worker}\">")
