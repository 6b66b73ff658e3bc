add_library(snell_store STATIC
  catalog.cpp
  housekeeping.cpp
  inference.cpp
  interface.cpp
  models.cpp
  routes.cpp
  runner.cpp
  tensors.cpp
  worker.cpp)
target_link_libraries(snell_store PRIVATE
  snell_serve snell::formats snell_json fmt::fmt PkgConfig::xxhash Threads::Threads)
target_compile_definitions(snell_store PRIVATE SNELL_VERSION="${PROJECT_VERSION}")
# The work is in the kernels, and more optimising would only lengthen the build.
target_compile_options(snell_store PRIVATE -O1)
snell_settings(snell_store)
