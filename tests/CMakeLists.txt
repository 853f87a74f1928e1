find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp memory/*.cpp ops/*.cpp)
add_executable(memplan_tests ${sources})
target_link_libraries(memplan_tests PRIVATE memplan::memory memplan::ops GTest::gtest_main)
gtest_discover_tests(memplan_tests DISCOVERY_MODE PRE_TEST)
