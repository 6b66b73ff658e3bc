# For json.hpp, also reachable as "formats/json.hpp". Link it beside snell::formats, as
# $<BUILD_INTERFACE:snell_json>: it is not installed.
add_library(snell_json INTERFACE)
target_include_directories(snell_json INTERFACE
  ${PROJECT_SOURCE_DIR}/libs ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(snell_json INTERFACE nlohmann_json::nlohmann_json)

snell_library(formats
  checkpoint.cpp
  etag.cpp
  fetch_model.cpp
  file.cpp
  gguf.cpp
  gguf_choice.cpp
  gguf_part.cpp
  http.cpp
  hub_cache.cpp
  hub_client.cpp
  hub_settings.cpp
  hub_snapshot.cpp
  json.cpp
  safetensors.cpp
  text_file.cpp)
target_link_libraries(snell_formats PRIVATE
  CURL::libcurl OpenSSL::Crypto fmt::fmt $<BUILD_INTERFACE:snell_json>)
set_source_files_properties(http.cpp PROPERTIES
  COMPILE_DEFINITIONS SNELL_VERSION="${PROJECT_VERSION}")
