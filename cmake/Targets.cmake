# How this project declares a library and a test program.

# Warnings, and units. With SNELL_UNITY a folder's sources are one unit, which halves the time
# to build and to lint. So a name that is private to a file must still be unique in its folder.
function(snell_settings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  if(SNELL_UNITY AND count GREATER 1)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  endif()
  foreach(source ${sources})
    get_filename_component(folder ${source} ABSOLUTE)
    cmake_path(GET folder PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

# snell::snell stands for all the libraries together.
add_library(snell_all INTERFACE)
add_library(snell::snell ALIAS snell_all)
set_target_properties(snell_all PROPERTIES EXPORT_NAME snell)
install(TARGETS snell_all EXPORT snell)

# snell_library(NAME SOURCE...) makes and installs the static library snell::NAME.
function(snell_library name)
  add_library(snell_${name} STATIC ${ARGN})
  add_library(snell::${name} ALIAS snell_${name})
  set_target_properties(snell_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(snell_${name} PUBLIC cxx_std_20)
  target_include_directories(snell_${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  snell_settings(snell_${name})
  target_link_libraries(snell_all INTERFACE snell_${name})
  install(TARGETS snell_${name} EXPORT snell)
endfunction()

set(SNELL_GPU_CASES "*/*_gpu_*:*/gpu_*:*/*_gpu")

# snell_test(NAME SOURCE...) makes the GoogleTest program NAME_test. Test code is not optimised:
# it would cost more to build than it saves.
function(snell_test name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O0)
  target_compile_definitions(${name}_test PRIVATE SNELL_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
  snell_settings(${name}_test)
  # The cases for a GPU run in one process, since starting one for each takes long even to skip it.
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_FILTER "-${SNELL_GPU_CASES}"
    PROPERTIES ENVIRONMENT SNELL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endfunction()
