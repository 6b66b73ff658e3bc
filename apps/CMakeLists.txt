add_executable(snell
  bench.cpp
  cluster.cpp
  compile.cpp
  deploy.cpp
  embed.cpp
  inspect.cpp
  json.cpp
  main.cpp
  model.cpp
  page.cpp
  perplexity.cpp
  run.cpp
  serve.cpp
  terminal.cpp
  tune.cpp)
target_link_libraries(snell PRIVATE snell::models snell_serve snell_store CURL::libcurl
  CLI11::CLI11 fmt::fmt snell_json)
snell_settings(snell)
# Optimising the argument parser would double the time that it takes to build.
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS SNELL_VERSION="${PROJECT_VERSION}")
install(TARGETS snell)

add_executable(snell-worker worker.cpp)
target_include_directories(snell-worker PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(snell-worker PRIVATE snell::core)
snell_settings(snell-worker)
install(TARGETS snell-worker)
add_dependencies(snell snell-worker)
