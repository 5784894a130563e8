find_package(GTest REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB operator_tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(cpu_tests ${operator_tests} cpu/targets.cpp cpu/buffer_pool_test.cpp)
target_include_directories(cpu_tests PRIVATE .)
target_link_libraries(cpu_tests PRIVATE xpufuse_cpu xpufuse_options GTest::gtest_main)
add_test(NAME cpu COMMAND cpu_tests --gtest_brief=1)

# AVX-512's vector width and tile, in portable code, so that any processor tests that geometry.
option(XPUFUSE_TEST_WIDE "Also test 16-lane kernels built without AVX-512" OFF)
if(XPUFUSE_TEST_WIDE)
  xpufuse_add_kernels(wide 16 12 2 -O1 -Wno-psabi)
  target_link_libraries(cpu_tests PRIVATE xpufuse_wide OpenMP::OpenMP_CXX)
  target_compile_definitions(cpu_tests PRIVATE XPUFUSE_TEST_WIDE)
endif()
