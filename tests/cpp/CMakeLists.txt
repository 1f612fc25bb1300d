# The installed GoogleTest if there is one, and otherwise a download.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(
  GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_compile_options(-O0)  # The tests take longer to optimize than to run.

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(fxx_tests ${test_sources})
target_link_libraries(fxx_tests PRIVATE fxx_core GTest::gtest_main)
set_target_properties(fxx_tests PROPERTIES UNITY_BUILD_RELOCATABLE ON)
add_test(NAME fxx_tests COMMAND fxx_tests)

# A program of its own, because libfxx registers the same operators as fxx_core.
add_executable(fxx_api_tests api/capture_test.cpp)
target_link_libraries(fxx_api_tests PRIVATE fxx GTest::gtest_main)
add_test(NAME fxx_api_tests COMMAND fxx_api_tests)

# Only for clang-tidy. A Python test builds the example against the installed package.
file(GLOB example_sources ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp)
add_library(fxx_example OBJECT EXCLUDE_FROM_ALL ${example_sources})
set_target_properties(fxx_example PROPERTIES UNITY_BUILD OFF)
target_link_libraries(fxx_example PRIVATE fxx)
