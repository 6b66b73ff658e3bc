# What the tests of the core share. Whatever links it may include the headers of src/.
add_library(test_support STATIC
  comparison.cpp devices.cpp emulated_cpu.cpp host_cuda.cpp host_matrix_unit.cpp random_graph.cpp
  random_ops.cpp thread_block.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC snell::core fmt::fmt GTest::gtest)
target_compile_options(test_support PRIVATE -O0)
# These run for every access and every shuffle of a kernel.
set_source_files_properties(host_cuda.cpp host_matrix_unit.cpp thread_block.cpp
  PROPERTIES COMPILE_OPTIONS -O2)
snell_settings(test_support)

snell_test(core
  expectations.cpp
  expr_test.cpp
  functions_test.cpp
  long_axes_test.cpp
  mistakes_test.cpp
  nn_test.cpp
  ops_test.cpp
  random_graph_test.cpp)
target_link_libraries(core_test PRIVATE test_support snell::nn)

add_executable(run_on_host_cuda run_on_host_cuda.cpp)
target_link_libraries(run_on_host_cuda PRIVATE test_support)
snell_settings(run_on_host_cuda)
