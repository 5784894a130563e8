# The system's GoogleTest if there is one.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
  FIND_PACKAGE_ARGS 1.11 NAMES GTest)
FetchContent_MakeAvailable(googletest)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# What every back end's program runs. As one unit they compile in a quarter of the time, so each file
# has a namespace of its own. clang-tidy and editors read them one by one, from a target never built.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
foreach(name operator_tests operator_tests_one_by_one)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(${name} PUBLIC . ${generated_include})
  # The time goes into compiling the tests, not into running them.
  target_compile_options(${name} PUBLIC -O1)
  target_link_libraries(${name} PUBLIC xpufuse_options GTest::gtest_main)
endforeach()
set_target_properties(operator_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(TARGET xpufuse_cpu)
  add_subdirectory(cpu)
endif()
if(TARGET xpufuse_sycl)
  add_subdirectory(sycl)
endif()
