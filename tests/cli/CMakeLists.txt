snell_test(cli command.cpp command_test.cpp search_test.cpp)
target_link_libraries(cli_test PRIVATE tiny_model nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE SNELL_COMMAND="$<TARGET_FILE:snell>")
add_dependencies(cli_test snell)
