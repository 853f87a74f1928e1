cmake_minimum_required(VERSION 3.24)
project(trace_step LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(memplan REQUIRED)
add_executable(trace_step trace_step.cpp)
target_link_libraries(trace_step PRIVATE memplan::tracer memplan::memory)
add_executable(meta_matmul meta_matmul.cpp)
target_link_libraries(meta_matmul PRIVATE memplan::meta_tensor)

enable_testing()
add_test(NAME trace_step COMMAND trace_step)
# Two 4096 x 4096 float matrices.
set_tests_properties(trace_step PROPERTIES PASS_REGULAR_EXPRESSION "^fits.*parameters: 134217728\n")
add_test(NAME meta_matmul COMMAND meta_matmul)
# The result, and a contiguous copy of the strided operand.
set_tests_properties(meta_matmul PROPERTIES PASS_REGULAR_EXPRESSION "2048, 1024. took 12582912\n")
