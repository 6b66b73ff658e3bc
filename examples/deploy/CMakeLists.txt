# A project of its own, against an installed Snell:
#   cmake -S examples/deploy -B build-deploy -D CMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
# Snell's static library needs the C++ runtime, so C++ does the linking.
project(run_compiled LANGUAGES C CXX)

find_package(snell 0.1 REQUIRED COMPONENTS core)
add_executable(run_compiled main.c)
target_link_libraries(run_compiled PRIVATE snell::core)
