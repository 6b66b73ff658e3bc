snell_test(formats
  checkpoint_test.cpp fetch_model_test.cpp gguf_test.cpp mock_hub.cpp text_file_test.cpp)
target_link_libraries(formats_test PRIVATE snell::formats snell_json httplib::httplib)
