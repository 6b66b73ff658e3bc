# What the tests of the core share. Whatever links it may include the headers of src/.
add_library(test_support STATIC comparison.cpp devices.cpp random_graph.cpp random_ops.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC snell::core fmt::fmt GTest::gtest)
target_compile_options(test_support PRIVATE -O0)
snell_warnings(test_support)

snell_test(core
  random_graph_test.cpp)
target_link_libraries(core_test PRIVATE test_support snell::nn)
