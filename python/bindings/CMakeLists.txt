find_package(pybind11 3 CONFIG REQUIRED)

function(memplan_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN} errors.cpp)
  # `import torch` loads LibTorch first, so the module needs no search path for it.
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON)
  install(TARGETS ${name} LIBRARY DESTINATION memplan/_native COMPONENT python)
endfunction()

memplan_module(_core core_module.cpp allocator.cpp chronicle.cpp layouts.cpp ops.cpp placement.cpp planner.cpp prediction.cpp snapshot_reader.cpp stacks.cpp trace.cpp)
target_link_libraries(_core PRIVATE memplan::planner)
set_property(SOURCE core_module.cpp PROPERTY COMPILE_DEFINITIONS MEMPLAN_TORCH_VERSION="${TORCH_VERSION}")

memplan_module(_tracer tracer_module.cpp live_log.cpp meta_tensor.cpp probe.cpp recording.cpp source_lines.cpp tape.cpp virtual_device.cpp)
target_link_libraries(_tracer PRIVATE memplan::meta_tensor memplan::tape "${TORCH_LIBRARY_DIR}/libtorch_python.so")
target_compile_definitions(_tracer PRIVATE AT_PER_OPERATOR_HEADERS)

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
memplan_module(_runtime ${runtime_sources})
target_link_libraries(_runtime PRIVATE memplan::runtime)
# For DLPack's header alone.
target_include_directories(_runtime SYSTEM PRIVATE $<TARGET_PROPERTY:memplan::torch,INTERFACE_INCLUDE_DIRECTORIES>)
