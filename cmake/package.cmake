# Installs the libraries and headers for find_package(xpufuse), as the component "cpp".
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(component COMPONENT cpp)
# A wheel leaves the component out, but its build can still install it by name.
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/xpufuse)
# What users' own kernels include: a root of its own, since it stands for src/.
set(kernel_folder ${CMAKE_INSTALL_INCLUDEDIR}/xpufuse/kernels)

# Installs the targets xpufuse_<name> as xpufuse::<name>, for the first name's back end.
function(xpufuse_export backend)
  foreach(name IN LISTS ARGV)
    set_target_properties(xpufuse_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS xpufuse_${name} EXPORT xpufuse-${backend} ${component})
  endforeach()
  target_include_directories(xpufuse_${backend} INTERFACE
    $<BUILD_INTERFACE:${generated_include}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_features(xpufuse_${backend} INTERFACE cxx_std_20)
  install(EXPORT xpufuse-${backend} NAMESPACE xpufuse:: DESTINATION ${package_folder} ${component})
endfunction()

# Adds xpufuse_<backend>_kernels, for sources that include gpu/device.h.
function(xpufuse_add_kernel_interface backend)
  set(name xpufuse_${backend}_kernels)
  add_library(${name} INTERFACE)
  target_link_libraries(${name} INTERFACE xpufuse_${backend})
  target_include_directories(${name} INTERFACE $<INSTALL_INTERFACE:${kernel_folder}>)
  target_compile_definitions(${name} INTERFACE XPUFUSE_GPU_PLATFORM="${backend}/device/platform.h")
  install(DIRECTORY src/common src/gpu src/math src/${backend} DESTINATION ${kernel_folder}
    ${component} FILES_MATCHING PATTERN *.h)
endfunction()

if(TARGET xpufuse_cpu)
  xpufuse_export(cpu)
endif()

if(TARGET xpufuse_cuda)
  xpufuse_add_kernel_interface(cuda)
  target_link_libraries(xpufuse_cuda_kernels INTERFACE xpufuse_cuda_runtime)
  target_compile_features(xpufuse_cuda_kernels INTERFACE cuda_std_20)
  # On Hopper a launch overlaps the one before it, and only code for sm_90 waits for its results.
  target_compile_options(xpufuse_cuda_kernels INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-gencode=arch=compute_90$<COMMA>code=sm_90>")
  xpufuse_export(cuda cuda_kernels cuda_runtime)
  install(FILES cmake/cuda20.cmake DESTINATION ${package_folder} ${component})
endif()

if(TARGET xpufuse_sycl)
  xpufuse_add_kernel_interface(sycl)
  target_compile_definitions(xpufuse_sycl_kernels INTERFACE
    XPUFUSE_SUB_GROUP_SIZE=${XPUFUSE_SYCL_SUB_GROUP_SIZE})
  # icpx defaults to unsafe math.
  target_compile_options(xpufuse_sycl_kernels INTERFACE -fsycl -fp-model=precise)
  target_link_options(xpufuse_sycl_kernels INTERFACE -fsycl)
  xpufuse_export(sycl sycl_kernels)
  if(TARGET xpufuse_onednn)
    install(TARGETS xpufuse_onednn LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} ${component})
  endif()
endif()

# Before 1.0, a minor release may change the interface.
write_basic_package_version_file(xpufuse-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/xpufuse-config.cmake ${PROJECT_BINARY_DIR}/xpufuse-config-version.cmake
  DESTINATION ${package_folder} ${component})
install(DIRECTORY include/xpufuse ${generated_include}/xpufuse TYPE INCLUDE ${component})
