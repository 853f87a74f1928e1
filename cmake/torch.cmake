# find_package(Torch) wants a CUDA toolkit whenever torch is a CUDA build, so the target is our own.
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
  OUTPUT_VARIABLE torch_description
  COMMAND_ERROR_IS_FATAL ANY)
cmake_language(EVAL CODE "${torch_description}")
if(TORCH_PROBLEM)
  message(FATAL_ERROR "${TORCH_PROBLEM}")
endif()
message(STATUS "Building against torch ${TORCH_VERSION} in ${TORCH_LIBRARY_DIR}")

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/cuda_ops.inc" CONTENT "${TORCH_CUDA_OPS}")
configure_file(cmake/torch_target.cmake.in torch_target.cmake @ONLY)
include("${PROJECT_BINARY_DIR}/torch_target.cmake")
