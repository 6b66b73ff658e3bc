snell_test(text chat_template_test.cpp gguf_test.cpp template_limits_test.cpp tokenizer_test.cpp)
target_include_directories(text_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(text_test PRIVATE snell::text snell::formats snell_json)

add_executable(print_text print_text.cpp)
target_link_libraries(print_text PRIVATE snell::text snell::formats snell_json)
target_compile_options(print_text PRIVATE -O0)
snell_settings(print_text)
