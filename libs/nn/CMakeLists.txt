snell_library(nn config.cpp layers.cpp parameters.cpp recurrent.cpp transformer.cpp)
target_link_libraries(snell_nn
  PUBLIC snell::core snell::formats
  PRIVATE $<BUILD_INTERFACE:snell_json>)
# It only builds graphs, which takes no time beside compiling them.
target_compile_options(snell_nn PRIVATE -O1)
