# The command's servers. They have no public header, and are not installed.
add_library(snell_serve STATIC
  http/body.cpp
  http/connection.cpp
  http/dispatch.cpp
  http/metrics.cpp
  http/parser.cpp
  http/server.cpp
  http/socket.cpp
  openai/choice.cpp
  openai/generator.cpp
  openai/json_text.cpp
  openai/messages.cpp
  openai/openai.cpp
  openai/parameters.cpp
  openai/request.cpp
  openai/tool_calls.cpp)
target_include_directories(snell_serve PUBLIC ${PROJECT_SOURCE_DIR}/libs)
target_include_directories(snell_serve SYSTEM PRIVATE ${SNELL_BOOST_HEADERS})
target_link_libraries(snell_serve
  PUBLIC snell::models
  PRIVATE CURL::libcurl fmt::fmt snell_json Threads::Threads ZLIB::ZLIB)
snell_settings(snell_serve)
# Beast is slow to compile, so a change to the rest of the folder should not compile it again.
set_source_files_properties(http/parser.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# GCC 12 sees overlapping copies in std::string where there are none.
target_compile_options(snell_serve PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
