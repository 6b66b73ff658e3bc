snell_library(quant codebooks.cpp formats.cpp matrix.cpp quantize.cpp readers.cpp)
target_link_libraries(snell_quant PUBLIC snell::core PRIVATE fmt::fmt)
