snell_test(text chat_template_test.cpp template_limits_test.cpp tokenizer_test.cpp)
target_include_directories(text_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(text_test PRIVATE snell::text snell::formats snell_json)
