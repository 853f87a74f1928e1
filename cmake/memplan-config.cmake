include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/torch_target.cmake" OPTIONAL)
include("${CMAKE_CURRENT_LIST_DIR}/memplan-targets.cmake")
