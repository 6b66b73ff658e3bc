file(READ api/page.html page)
configure_file(api/page.cpp.in page.cpp @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS api/page.html)

# The command's servers. They have no public header, and are not installed.
add_library(snell_serve STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/page.cpp
  api/answer.cpp
  api/anthropic.cpp
  api/completion_reply.cpp
  api/completions.cpp
  api/generation.cpp
  api/generator.cpp
  api/logprobs.cpp
  api/responses.cpp
  api/routes.cpp
  api/served_model.cpp
  api/task.cpp
  api/tokens.cpp
  chat/arguments.cpp
  chat/calls.cpp
  chat/history.cpp
  chat/layout.cpp
  chat/reader.cpp
  chat/rules.cpp
  chat/syntax.cpp
  embed/embedding_service.cpp
  http/body.cpp
  http/connection.cpp
  http/dispatch.cpp
  http/json_text.cpp
  http/metrics.cpp
  http/origins.cpp
  http/parameters.cpp
  http/parser.cpp
  http/server.cpp
  http/socket.cpp)
target_include_directories(snell_serve PUBLIC ${PROJECT_SOURCE_DIR}/libs)
target_include_directories(snell_serve SYSTEM PRIVATE ${SNELL_BOOST_HEADERS})
target_link_libraries(snell_serve
  PUBLIC snell::embed snell::models
  PRIVATE CURL::libcurl fmt::fmt OpenSSL::Crypto snell_json Threads::Threads ZLIB::ZLIB)
snell_settings(snell_serve)
# Beast is slow to compile, so a change to the rest of the folder should not compile it again.
set_source_files_properties(http/parser.cpp ${CMAKE_CURRENT_BINARY_DIR}/page.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
# GCC 12 sees overlapping copies in std::string where there are none.
target_compile_options(snell_serve PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
