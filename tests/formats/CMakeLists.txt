add_library(mock_hub STATIC mock_hub.cpp)
target_include_directories(mock_hub INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(mock_hub PRIVATE httplib::httplib OpenSSL::Crypto fmt::fmt)
target_compile_options(mock_hub PRIVATE -O0)
snell_settings(mock_hub)

snell_test(formats
  checkpoint_test.cpp fetch_model_test.cpp file_draft_test.cpp gguf_test.cpp hub_faults_test.cpp
  json_test.cpp text_file_test.cpp)
target_link_libraries(formats_test PRIVATE snell::formats snell_json mock_hub)
