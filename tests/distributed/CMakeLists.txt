# What every rank runs: alone, where its collectives have one member, and under mpirun.
add_executable(ranks_test ranks/external_test.cpp ranks/model_test.cpp ranks/random_test.cpp
  ranks/search_test.cpp ranks/splits_test.cpp ranks/training_test.cpp)
target_link_libraries(ranks_test PRIVATE
  snell::distributed snell::autograd snell::models snell::nn test_support tiny_model
  GTest::gmock GTest::gtest_main)
target_compile_options(ranks_test PRIVATE -O0)
snell_settings(ranks_test)

snell_test(distributed job_test.cpp)
target_include_directories(distributed_test PRIVATE ../core)
target_link_libraries(distributed_test PRIVATE tiny_model snell::core)
target_compile_definitions(distributed_test PRIVATE
  SNELL_COMMAND="$<TARGET_FILE:snell>"
  SNELL_MOCK_NVIDIA="$<TARGET_FILE:mock_nvidia>"
  SNELL_RANKS_TEST="$<TARGET_FILE:ranks_test>"
  SNELL_TWO_NETWORKS="${CMAKE_CURRENT_SOURCE_DIR}/two_networks")
add_dependencies(distributed_test snell ranks_test mock_nvidia)
