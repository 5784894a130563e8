# icpx compiles only the sources with kernels. The ordinary compiler does the rest and links, so
# this library needs no other C++ runtime than the CPU back end's.
include(toolchain.cmake)
if(sycl_missing)
  message(FATAL_ERROR "Cannot build the Intel GPU back end: ${sycl_missing}")
endif()
include(gpus.cmake)

add_library(xpufuse_sycl_runtime INTERFACE)
target_include_directories(xpufuse_sycl_runtime SYSTEM INTERFACE ${sycl_include})
target_compile_definitions(xpufuse_sycl_runtime INTERFACE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
target_link_libraries(xpufuse_sycl_runtime INTERFACE ${sycl_library})
# Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, which may hold another release.
target_link_options(xpufuse_sycl_runtime INTERFACE LINKER:--disable-new-dtags)

cmake_path(GET sycl_library PARENT_PATH runtime_folders)
set(libraries xpufuse_sycl)
if(onednn_prefix)
  list(PREPEND runtime_folders ${onednn_prefix}/lib)
  list(APPEND libraries xpufuse_onednn)
  # The back end loads this from its own folder, and works without it.
  file(GLOB onednn_sources CONFIGURE_DEPENDS onednn/*.cpp)
  add_library(xpufuse_onednn MODULE ${onednn_sources})
  set_target_properties(xpufuse_onednn PROPERTIES
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(xpufuse_onednn SYSTEM PRIVATE ${onednn_prefix}/include)
  target_link_options(xpufuse_onednn PRIVATE LINKER:--no-undefined,--exclude-libs=ALL)
  target_link_libraries(xpufuse_onednn PRIVATE
    xpufuse_options xpufuse_runtime ${onednn_prefix}/lib/libdnnl.so xpufuse_sycl_runtime)
endif()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/gpu/*.cpp)
list(APPEND kernel_sources ${CMAKE_CURRENT_SOURCE_DIR}/gemm/gather.cpp)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM host_sources ${kernel_sources})
list(FILTER host_sources EXCLUDE REGEX "/sycl/onednn/[^/]+$")
set(tile_sources ${kernel_sources})
list(FILTER kernel_sources EXCLUDE REGEX "_on_tiles.cpp$")
list(FILTER tile_sources INCLUDE REGEX "_on_tiles.cpp$")

add_library(xpufuse_sycl_host OBJECT ${host_sources})
set_target_properties(xpufuse_sycl_host PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_libraries(xpufuse_sycl_host PRIVATE xpufuse_options xpufuse_sycl_runtime)

set(platform XPUFUSE_GPU_PLATFORM="sycl/device/platform.h" XPUFUSE_GPU_TILES="sycl/device/tiles.h")

# Never built: it tells clang-tidy and editors how to read the kernels, as plain C++.
add_library(xpufuse_sycl_as_cpp OBJECT EXCLUDE_FROM_ALL ${kernel_sources} ${tile_sources})
target_compile_definitions(xpufuse_sycl_as_cpp PRIVATE
  ${platform} XPUFUSE_SUB_GROUP_SIZE=16 XPUFUSE_TILES=plain)
target_compile_options(xpufuse_sycl_as_cpp PRIVATE
  -Wno-unknown-attributes -Wno-deprecated-declarations)
target_link_libraries(xpufuse_sycl_as_cpp PRIVATE xpufuse_options xpufuse_sycl_runtime)

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
cmake_path(GET libgcc PARENT_PATH gcc_folder)
set(icpx ${XPUFUSE_ICPX} --no-default-config --gcc-install-dir=${gcc_folder} -no-intel-lib
  -fsycl -fPIC -fp-model=precise)
# As in PyTorch's build. Otherwise a GPU approximates quotients and roots whatever the -fp-model,
# and may reach a buffer by 32-bit offsets.
set(precise -cl-fp32-correctly-rounded-divide-sqrt)
set(large_buffers -cl-intel-greater-than-4GB-buffer-required)

# Appends to `objects` the SOURCES as icpx compiles them with FLAGS, and their device code: SPIR-V,
# and binaries for the GPUS.
function(xpufuse_compile_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 "" "" SUB_GROUP_SIZE "SOURCES;FLAGS;GPUS")
  if(NOT _SOURCES)
    return()
  endif()
  # The CPU device refuses SPIR-V with `large_buffers`. It needs none while pointers reach kernels
  # inside structs, as the tests check.
  set(link_flags -Xsycl-target-backend=spir64 ${precise})
  if(_GPUS)
    list(JOIN _GPUS "," devices)
    list(APPEND _FLAGS -fsycl-targets=spir64_gen,spir64)
    list(APPEND link_flags -Xsycl-target-backend=spir64_gen
      "-device ${devices} -options '${precise} ${large_buffers}'")
    cmake_path(GET XPUFUSE_OCLOC PARENT_PATH ocloc_folder)
    set(with_ocloc ${CMAKE_COMMAND} -E env "PATH=${ocloc_folder}:/usr/bin:/bin")
  else()
    list(APPEND _FLAGS -fsycl-targets=spir64)
  endif()
  list(TRANSFORM platform PREPEND -D)
  foreach(source IN LISTS _SOURCES)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/src OUTPUT_VARIABLE stem)
    string(MAKE_C_IDENTIFIER ${stem} stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}_${stem}.o)
    set(images ${CMAKE_CURRENT_BINARY_DIR}/${name}_${stem}_images.o)
    list(APPEND objects ${object} ${images})
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
      COMMAND ${icpx} ${_FLAGS} -std=c++20 -Wall -Wextra -Wno-missing-field-initializers
        # The pass for the device does not see that a kernel's registration has an effect.
        -Wno-unused-const-variable
        -fvisibility=hidden -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
        ${platform} -DXPUFUSE_SUB_GROUP_SIZE=${_SUB_GROUP_SIZE}
        -MD -MF ${object}.d -c ${source} -o ${object})
    # For each source apart, so that a change to one does not compile them all for every GPU again.
    add_custom_command(OUTPUT ${images} DEPENDS ${object} VERBATIM
      COMMAND ${with_ocloc} ${icpx} ${_FLAGS} ${link_flags} -fsycl-link
        -fsycl-device-code-split=per_source ${object} -o ${images})
  endforeach()
  set(objects ${objects} PARENT_SCOPE)
endfunction()

# The back end as the shared library `name`, from `objects`.
function(xpufuse_add_sycl_library name)
  add_library(${name} SHARED ${objects} $<TARGET_OBJECTS:xpufuse_sycl_host>)
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  set_target_properties(${name} PROPERTIES BUILD_RPATH "${runtime_folders}")
  target_link_options(${name} PRIVATE LINKER:--no-undefined)
  target_link_libraries(${name} PRIVATE
    xpufuse_sycl_runtime ${CMAKE_DL_LIBS} $<LINK_LIBRARY:WHOLE_ARCHIVE,xpufuse_runtime>)
  if(TARGET xpufuse_onednn)
    add_dependencies(${name} xpufuse_onednn)
  endif()
endfunction()

# Every Intel GPU has sub-groups of 16 and of 32. At 16 a work-item has twice the registers.
set(XPUFUSE_SYCL_SUB_GROUP_SIZE 16 CACHE STRING "Work-items in a sub-group: 16 or 32")
set(objects "")
xpufuse_compile_kernels(kernels SOURCES ${kernel_sources}
  SUB_GROUP_SIZE ${XPUFUSE_SYCL_SUB_GROUP_SIZE} FLAGS -O2 GPUS ${gpus})
# A GPU's compiler refuses the tiles of another. No GPU takes the plain ones by default.
xpufuse_compile_kernels(plain SOURCES ${tile_sources}
  SUB_GROUP_SIZE 16 FLAGS -O2 -DXPUFUSE_TILES=plain)
foreach(lanes 8 16)
  # A build for some named GPUs leaves out the tiles that none of them has.
  if(gpus AND NOT gpus_by_default AND NOT gpus_with_xmx${lanes})
    continue()
  endif()
  xpufuse_compile_kernels(xmx${lanes} SOURCES ${tile_sources} SUB_GROUP_SIZE ${lanes}
    FLAGS -O2 -DXPUFUSE_TILES=xmx${lanes} -DXPUFUSE_XMX GPUS ${gpus_with_xmx${lanes}})
endforeach()
xpufuse_add_sycl_library(xpufuse_sycl)

# For the tests, which thereby cover the other sizes of sub-group too. Above -O0 the CPU device takes
# many minutes to compile the checks, and at -O0 every variable would be checked as private memory.
set(objects "")
set(sanitize -O0 -Xarch_device -fsanitize=address -Xarch_device -mllvm=-asan-spir-privates=0)
xpufuse_compile_kernels(sanitized SOURCES ${kernel_sources} SUB_GROUP_SIZE 32 FLAGS ${sanitize})
xpufuse_compile_kernels(sanitized_plain SOURCES ${tile_sources}
  SUB_GROUP_SIZE 8 FLAGS ${sanitize} -DXPUFUSE_TILES=plain)
xpufuse_add_sycl_library(xpufuse_sycl_sanitized)
set_target_properties(xpufuse_sycl_sanitized PROPERTIES EXCLUDE_FROM_ALL ON)

include(install.cmake)
