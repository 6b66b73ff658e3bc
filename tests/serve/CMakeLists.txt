snell_test(serve http_test.cpp tool_calls_test.cpp)
target_link_libraries(serve_test PRIVATE snell_serve ZLIB::ZLIB)
