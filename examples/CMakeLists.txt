# Built with Snell, or on their own against an installed one: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET snell::snell)
  project(snell_examples LANGUAGES CXX)
  find_package(snell 0.1 REQUIRED)
endif()

set(names attention embed generate lora lstm matmul ppo train_gpt whisper)
add_library(example_media STATIC media/wav.cpp)
target_link_libraries(example_media PUBLIC snell::core)

find_path(STB_INCLUDE_DIR stb_image_write.h PATH_SUFFIXES stb)
if(STB_INCLUDE_DIR)
  list(APPEND names diffusion resnet vlm)
  target_sources(example_media PRIVATE media/image.cpp)
  target_include_directories(example_media SYSTEM PRIVATE ${STB_INCLUDE_DIR})
else()
  message(STATUS "The examples with images are left out: they need libstb-dev")
endif()

foreach(name IN LISTS names)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE example_media snell::snell)
endforeach()

if(SNELL_BUILD_TESTS)
  foreach(name attention matmul)
    add_test(NAME Examples.${name} COMMAND example_${name} cpu 1)
    set_tests_properties(Examples.${name} PROPERTIES
      ENVIRONMENT SNELL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
  endforeach()
endif()
