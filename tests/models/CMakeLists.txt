add_library(tiny_model OBJECT tiny_model.cpp)
target_include_directories(tiny_model PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tiny_model PUBLIC snell::formats PRIVATE fmt::fmt)
target_compile_options(tiny_model PRIVATE -O0)
target_compile_definitions(tiny_model PRIVATE SNELL_TEST_CACHE="${PROJECT_BINARY_DIR}/test-cache")
snell_settings(tiny_model)

snell_test(models adapter_test.cpp batch_test.cpp folder_test.cpp generate_test.cpp graph_test.cpp long_rope_test.cpp
  page_pool_test.cpp recurrent_test.cpp speculation_test.cpp)
target_include_directories(models_test PRIVATE ${PROJECT_SOURCE_DIR}/libs)
target_link_libraries(models_test PRIVATE snell::models mock_hub tiny_model)

add_executable(print_logits print_logits.cpp)
target_include_directories(print_logits PRIVATE ${PROJECT_SOURCE_DIR}/libs)
target_link_libraries(print_logits PRIVATE snell::models)
snell_settings(print_logits)
