snell_library(nn attention.cpp modules.cpp)
target_link_libraries(snell_nn PUBLIC snell::core)
