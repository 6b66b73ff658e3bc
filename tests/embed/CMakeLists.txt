snell_test(embed batcher_test.cpp)
target_include_directories(embed_test PRIVATE ${PROJECT_SOURCE_DIR}/libs)
target_link_libraries(embed_test PRIVATE snell::embed)

add_executable(print_embeddings print_embeddings.cpp)
target_link_libraries(print_embeddings PRIVATE snell::embed snell_json)
target_compile_options(print_embeddings PRIVATE -O0)
snell_settings(print_embeddings)
