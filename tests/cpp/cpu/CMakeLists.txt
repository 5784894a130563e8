# Built only when named, so that installing the package does not wait for it.
add_executable(cpu_tests EXCLUDE_FROM_ALL targets.cpp buffer_pool_test.cpp)
target_link_libraries(cpu_tests PRIVATE operator_tests xpufuse_cpu)
foreach(shard 0 1)
  add_test(NAME cpu_${shard} COMMAND cpu_tests --gtest_brief=1)
  # Threads that spin while they wait would starve the other shard.
  set_tests_properties(cpu_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard};OMP_WAIT_POLICY=passive")
endforeach()
if(XPUFUSE_SANITIZE AND XPUFUSE_WIDEST_ONLY)
  set_property(SOURCE buffer_pool_test.cpp PROPERTY COMPILE_DEFINITIONS XPUFUSE_WIDEST_ONLY)
endif()

# AVX-512's vector width and tile, in portable code, so that any processor tests that geometry.
option(XPUFUSE_TEST_WIDE "Also test 16-lane kernels built without AVX-512" OFF)
if(XPUFUSE_TEST_WIDE)
  xpufuse_add_kernels(wide 16 12 2 -O1 -Wno-psabi)
  set_target_properties(xpufuse_wide PROPERTIES EXCLUDE_FROM_ALL ON)
  target_link_libraries(cpu_tests PRIVATE xpufuse_wide OpenMP::OpenMP_CXX)
  target_compile_definitions(cpu_tests PRIVATE XPUFUSE_TEST_WIDE)
endif()
