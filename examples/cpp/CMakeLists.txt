cmake_minimum_required(VERSION 3.24)
project(trace_step LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(memplan REQUIRED)
add_executable(trace_step trace_step.cpp)
target_link_libraries(trace_step PRIVATE memplan::tracer memplan::memory)

enable_testing()
add_test(NAME trace_step COMMAND trace_step)
# Two 4096 x 4096 float matrices.
set_tests_properties(trace_step PROPERTIES PASS_REGULAR_EXPRESSION "^fits.*parameters: 134217728\n")
