# The installed GoogleTest if there is one, and otherwise a download.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(
  GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(fxx_tests ${test_sources})
target_link_libraries(fxx_tests PRIVATE fxx_core GTest::gtest_main)
add_test(NAME fxx_tests COMMAND fxx_tests)
