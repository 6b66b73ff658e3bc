cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(snell 0.1 REQUIRED COMPONENTS core nn formats text models)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE snell::snell)
