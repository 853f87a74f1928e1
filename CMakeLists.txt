cmake_minimum_required(VERSION 3.24)
project(memplan VERSION 0.1.0 LANGUAGES CXX)

option(MEMPLAN_TORCH "Build the tracer and the probe, which need LibTorch" ON)
option(MEMPLAN_PYTHON "Build the Python extension modules" OFF)
option(MEMPLAN_TESTS "Build the C++ tests" OFF)
option(MEMPLAN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(MEMPLAN_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
# Most of a file's compile time goes to the headers of torch, pybind11 and the standard library.
# A unity build reads them once for each target. In return, the files of one target cannot reuse a
# name, even in an unnamed namespace.
option(CMAKE_UNITY_BUILD "Compile all the sources of a target as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
add_compile_options(-Wall -Wextra)
if(MEMPLAN_SANITIZE OR MEMPLAN_SANITIZE_THREADS)
  # Instrumented code is slow to optimise, and the sanitizers see more of what is left unoptimised.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
  set(hot_code_options "")
else()
  # Without the alignment, the search's speed shifts by a few percent with where its loops land.
  set(hot_code_options "$<$<CONFIG:Release>:-O3;-falign-loops=64>")
endif()
if(MEMPLAN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
  # Under the sanitizers, GCC gives this warning for its own <regex>.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
if(MEMPLAN_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
endif()

include(GNUInstallDirs)

# One library for each folder, made of every source in it.
function(memplan_library name)
  cmake_parse_arguments(arg "" "" "FOLDERS;USES" ${ARGN})
  add_library(memplan_${name} STATIC)
  add_library(memplan::${name} ALIAS memplan_${name})
  set_target_properties(memplan_${name} PROPERTIES EXPORT_NAME ${name})
  foreach(folder IN LISTS arg_FOLDERS)
    file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
    file(GLOB headers CONFIGURE_DEPENDS "${folder}/*.h")
    target_sources(memplan_${name} PRIVATE ${sources} PUBLIC FILE_SET HEADERS FILES ${headers})
  endforeach()
  target_compile_features(memplan_${name} PUBLIC cxx_std_20)
  target_link_libraries(memplan_${name} PUBLIC ${arg_USES})
  install(TARGETS memplan_${name} EXPORT memplan-targets
    ARCHIVE COMPONENT cpp
    FILE_SET HEADERS DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/memplan" COMPONENT cpp)
endfunction()

memplan_library(core FOLDERS core)
find_package(Threads REQUIRED)
memplan_library(memory FOLDERS memory USES memplan::core Threads::Threads)
# The planner replays thousands of times.
target_compile_options(memplan_memory PRIVATE ${hot_code_options})
memplan_library(runtime FOLDERS runtime USES memplan::memory ${CMAKE_DL_LIBS})
memplan_library(ops FOLDERS ops ops/rules USES memplan::core)
memplan_library(planner FOLDERS planner planner/single_gpu planner/parallel USES memplan::memory memplan::ops)
# The search's inner loops are sums and maxima over short arrays.
target_compile_options(memplan_planner PRIVATE ${hot_code_options})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ops/profiles/convolutions.txt)
file(READ ops/profiles/convolutions.txt convolutions)
file(CONFIGURE OUTPUT generated/convolutions.inc CONTENT "R\"table(@convolutions@)table\"" @ONLY)
target_include_directories(memplan_ops PRIVATE "${PROJECT_BINARY_DIR}/generated")

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/memplan")
install(EXPORT memplan-targets NAMESPACE memplan:: DESTINATION "${package_dir}" COMPONENT cpp)
install(FILES cmake/memplan-config.cmake DESTINATION "${package_dir}" COMPONENT cpp)

if(MEMPLAN_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(MEMPLAN_TORCH)
  find_package(Python REQUIRED COMPONENTS Interpreter)
endif()

if(MEMPLAN_TORCH)
  include(cmake/torch.cmake)
  memplan_library(probe FOLDERS ops/probe USES memplan::ops memplan::torch ${CMAKE_DL_LIBS})
  memplan_library(tracer FOLDERS tracer USES memplan::probe)
  target_include_directories(memplan_tracer PRIVATE "${PROJECT_BINARY_DIR}/generated")
  memplan_library(meta_tensor FOLDERS meta_tensor USES memplan::memory memplan::tracer)
  memplan_library(tape FOLDERS tape USES memplan::tracer)
  foreach(target memplan_probe memplan_tracer memplan_meta_tensor memplan_tape)
    target_compile_definitions(${target} PRIVATE AT_PER_OPERATOR_HEADERS)
  endforeach()
  install(FILES "${PROJECT_BINARY_DIR}/torch_target.cmake" DESTINATION "${package_dir}" COMPONENT cpp)
endif()

if(MEMPLAN_PYTHON)
  add_subdirectory(python/bindings)
endif()

if(MEMPLAN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
