# The tests compile once, and link to the back end and to its build with the device sanitizer.
add_library(sycl_test_objects OBJECT EXCLUDE_FROM_ALL
  targets.cpp products_test.cpp lru_cache_test.cpp stream_test.cpp)
target_link_libraries(sycl_test_objects PUBLIC operator_tests xpufuse_sycl_runtime)

function(xpufuse_add_sycl_tests name sub_group_size sanitized)
  add_executable(${name}_tests EXCLUDE_FROM_ALL)
  target_link_libraries(${name}_tests PRIVATE operator_tests sycl_test_objects xpufuse_${name})
  get_target_property(runtime xpufuse_${name} BUILD_RPATH)
  set_target_properties(${name}_tests PROPERTIES BUILD_RPATH "${runtime}")
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
  # No sanitizer watches the host code here, so glibc spoils what is freed.
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "SUB_GROUP_SIZE=${sub_group_size};SANITIZED=${sanitized};MALLOC_PERTURB_=165")
endfunction()

xpufuse_add_sycl_tests(sycl ${XPUFUSE_SYCL_SUB_GROUP_SIZE} OFF)
xpufuse_add_sycl_tests(sycl_sanitized 32 ON)
