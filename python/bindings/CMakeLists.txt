find_package(pybind11 3 CONFIG REQUIRED)

function(memplan_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN} errors.cpp)
  # Bindings only convert arguments, and pybind11's templates are slow to optimise.
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  # `import torch` loads LibTorch first, so the module needs no search path for it.
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON)
  install(TARGETS ${name} LIBRARY DESTINATION memplan/_native COMPONENT python)
endfunction()

# A file in this folder belongs to `_tracer` if it includes a header that needs torch, or defines
# that module. Every other file belongs to `_core`.
set(needs_torch [[^#include [<"](ATen|c10|torch|tracer|tape|meta_tensor|ops/probe)/|^PYBIND11_MODULE\(_tracer,]])
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources "${CMAKE_CURRENT_SOURCE_DIR}/errors.cpp")
foreach(source IN LISTS sources)
  file(STRINGS "${source}" torch_lines REGEX "${needs_torch}")
  if(torch_lines)
    list(APPEND tracer_sources "${source}")
  else()
    list(APPEND core_sources "${source}")
  endif()
endforeach()

memplan_module(_core ${core_sources})
target_link_libraries(_core PRIVATE memplan::planner)
target_compile_definitions(_core PRIVATE MEMPLAN_TORCH_VERSION="${TORCH_VERSION}")

memplan_module(_tracer ${tracer_sources})
target_link_libraries(_tracer PRIVATE memplan::meta_tensor memplan::tape memplan::runtime
  "${TORCH_LIBRARY_DIR}/libtorch_python.so")
target_compile_definitions(_tracer PRIVATE AT_PER_OPERATOR_HEADERS)

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
memplan_module(_runtime ${runtime_sources})
target_link_libraries(_runtime PRIVATE memplan::runtime)
# For DLPack's header alone.
target_include_directories(_runtime SYSTEM PRIVATE $<TARGET_PROPERTY:memplan::torch,INTERFACE_INCLUDE_DIRECTORIES>)
