snell_test(serve http_test.cpp layout_test.cpp reader_test.cpp)
target_link_libraries(serve_test PRIVATE snell_serve ZLIB::ZLIB)
