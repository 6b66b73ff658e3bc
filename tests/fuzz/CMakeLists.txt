add_library(fuzz_readers OBJECT readers.cpp seeds.cpp)
target_include_directories(fuzz_readers PRIVATE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/libs/text ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(fuzz_readers PRIVATE SNELL_TESTS="${PROJECT_SOURCE_DIR}/tests")
target_compile_options(fuzz_readers PRIVATE -O0)
target_link_libraries(fuzz_readers PUBLIC snell::constraint snell::text snell::formats fmt::fmt PRIVATE snell_json)
snell_settings(fuzz_readers)

if(NOT SNELL_FUZZ)
  snell_test(fuzz mutation_test.cpp)
  target_link_libraries(fuzz_test PRIVATE fuzz_readers snell::models)
  return()
endif()

# Of the core and the models, only what reading a graph and a model's settings needs.
set(sources
  src/graph/accesses src/graph/base src/graph/checks src/graph/container src/graph/expr
  src/graph/expr_division src/graph/file src/graph/graph
  src/graph/scalar src/runtime/buffer src/runtime/cgroup src/runtime/system
  libs/models/config libs/models/families libs/models/generation_config libs/models/gguf_config
  libs/models/part_settings
  libs/models/quantization_config libs/models/rotary libs/models/settings libs/models/weights)
list(TRANSFORM sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0.cpp")
add_library(fuzz_core STATIC ${sources})
target_include_directories(fuzz_core PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_core PRIVATE snell::formats snell_json fmt::fmt PkgConfig::xxhash)
# The part of it that needs the whole compiler is unused, but only goes if it is not instrumented.
set_source_files_properties(${PROJECT_SOURCE_DIR}/libs/models/weights.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-sanitize=all;-ffunction-sections")

add_library(fuzz_entry OBJECT fuzzer.cpp)
add_custom_target(fuzzers)
foreach(reader safetensors gguf tokenizer jinja graph constraint)
  add_executable(fuzz_${reader})
  target_link_libraries(fuzz_${reader} PRIVATE fuzz_entry fuzz_readers fuzz_core)
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer LINKER:--gc-sections)
  add_dependencies(fuzzers fuzz_${reader})
endforeach()
