snell_library(formats file.cpp text_file.cpp)
target_link_libraries(snell_formats PRIVATE fmt::fmt)

# For #include "formats/json.hpp". Link it as $<BUILD_INTERFACE:snell_json>, beside snell::formats:
# it is not installed.
add_library(snell_json INTERFACE)
target_include_directories(snell_json INTERFACE ${PROJECT_SOURCE_DIR}/libs ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(snell_json INTERFACE nlohmann_json::nlohmann_json)
