snell_library(autograd grad.cpp rules.cpp training.cpp)
target_link_libraries(snell_autograd PUBLIC snell::core snell::formats)
# Building a graph takes no time beside compiling it, and the rules are slow to optimise.
target_compile_options(snell_autograd PRIVATE -O1)
