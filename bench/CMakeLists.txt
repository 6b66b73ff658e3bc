add_executable(snell-replay EXCLUDE_FROM_ALL replay.cpp)
target_include_directories(snell-replay PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(snell-replay PRIVATE snell::core snell::formats snell_json fmt::fmt)
snell_settings(snell-replay)

add_executable(snell-costs EXCLUDE_FROM_ALL costs/main.cpp costs/fit.cpp costs/record.cpp)
target_include_directories(snell-costs PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(snell-costs PRIVATE snell::core fmt::fmt Threads::Threads)
snell_settings(snell-costs)
