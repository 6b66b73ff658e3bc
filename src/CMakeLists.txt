file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
snell_library(core ${sources})
target_include_directories(snell_core PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(snell_core PRIVATE fmt::fmt PkgConfig::xxhash SQLite::SQLite3 Threads::Threads
  ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
