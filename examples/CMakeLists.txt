# Built with Snell, or on their own against an installed one: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET snell::snell)
  project(snell_examples LANGUAGES CXX)
  find_package(snell 0.1 REQUIRED)
endif()

foreach(name attention generate matmul)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE snell::snell)
endforeach()

if(SNELL_BUILD_TESTS)
  foreach(name attention matmul)
    add_test(NAME Examples.${name} COMMAND example_${name} cpu 1)
    set_tests_properties(Examples.${name} PROPERTIES
      ENVIRONMENT SNELL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
  endforeach()
endif()
