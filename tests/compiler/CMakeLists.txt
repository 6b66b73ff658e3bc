file(GLOB sources CONFIGURE_DEPENDS *.cpp)
snell_test(compiler ${sources})
target_link_libraries(compiler_test PRIVATE test_support snell::nn)
add_dependencies(compiler_test snell-worker)
