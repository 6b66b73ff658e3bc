snell_test(constraint constraint_test.cpp)
target_include_directories(constraint_test PRIVATE ${PROJECT_SOURCE_DIR}/libs)
target_link_libraries(constraint_test PRIVATE snell::constraint)

add_executable(walk_constraint walk_constraint.cpp)
target_link_libraries(walk_constraint PRIVATE snell::constraint snell_json)
target_compile_options(walk_constraint PRIVATE -O0)
snell_settings(walk_constraint)
