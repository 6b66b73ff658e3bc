snell_test(quant quant_test.cpp)
target_include_directories(quant_test PRIVATE ${PROJECT_SOURCE_DIR}/libs)
target_link_libraries(quant_test PRIVATE snell::models snell_json)

add_executable(print_weights print_weights.cpp)
target_include_directories(print_weights PRIVATE ${PROJECT_SOURCE_DIR}/libs)
target_link_libraries(print_weights PRIVATE snell::models)
target_compile_options(print_weights PRIVATE -O0)
snell_settings(print_weights)
