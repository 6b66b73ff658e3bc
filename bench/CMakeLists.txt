add_executable(snell-replay EXCLUDE_FROM_ALL replay.cpp)
target_include_directories(snell-replay PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(snell-replay PRIVATE snell::core snell::formats snell_json fmt::fmt)
snell_settings(snell-replay)
