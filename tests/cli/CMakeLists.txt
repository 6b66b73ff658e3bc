add_library(mock_container MODULE mocks/container.cpp)
target_link_libraries(mock_container PRIVATE ${CMAKE_DL_LIBS})
add_library(mock_full_disk MODULE mocks/full_disk.cpp)
add_library(mock_nvidia MODULE mocks/nvidia.cpp)
target_link_libraries(mock_nvidia PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(mock_nvidia PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

snell_test(cli command.cpp command_test.cpp compile_test.cpp devices_test.cpp page_test.cpp search_test.cpp
  steering_test.cpp surroundings_test.cpp)
target_link_libraries(cli_test PRIVATE
  test_support mock_hub tiny_model snell::models nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_definitions(cli_test PRIVATE
  SNELL_COMMAND="$<TARGET_FILE:snell>"
  SNELL_WORKER_PROGRAM="$<TARGET_FILE:snell-worker>"
  SNELL_CONTAINER="$<TARGET_FILE:mock_container>"
  SNELL_FULL_DISK="$<TARGET_FILE:mock_full_disk>"
  SNELL_MOCK_NVIDIA="$<TARGET_FILE:mock_nvidia>")
add_dependencies(cli_test snell mock_container mock_full_disk mock_nvidia)
