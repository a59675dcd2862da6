cmake_minimum_required(VERSION 3.24)
project(nybble_example LANGUAGES CXX)

find_package(nybble 0.1 REQUIRED)
add_executable(multiply multiply.cpp)
target_link_libraries(multiply PRIVATE nybble::nybble)
