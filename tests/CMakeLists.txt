find_package(GTest REQUIRED)
include(GoogleTest)

# Test files reuse names for their helpers, so each is compiled on its own.
set(CMAKE_UNITY_BUILD OFF)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp memory/*.cpp ops/*.cpp planner/*.cpp)
add_executable(memplan_tests ${sources})
target_link_libraries(memplan_tests PRIVATE memplan::planner memplan::runtime GTest::gtest_main)
gtest_discover_tests(memplan_tests DISCOVERY_MODE PRE_TEST)

# Apart, so that ThreadSanitizer and compute-sanitizer can run it alone.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
add_executable(memplan_runtime_tests ${sources})
target_link_libraries(memplan_runtime_tests PRIVATE memplan::runtime GTest::gtest_main)
gtest_discover_tests(memplan_runtime_tests DISCOVERY_MODE PRE_TEST TEST_FILTER "-Cuda*")
gtest_discover_tests(memplan_runtime_tests DISCOVERY_MODE PRE_TEST TEST_FILTER "Cuda*" PROPERTIES LABELS gpu)
