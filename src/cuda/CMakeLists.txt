set(XPUFUSE_CUDA_ARCHITECTURES "75-real;80" CACHE STRING
  "GPUs to compile for besides Hopper, as CMAKE_CUDA_ARCHITECTURES names them")
option(XPUFUSE_CUDA_FAIL_ON_SPILL "Fail if a matrix kernel uses local memory" OFF)
option(XPUFUSE_CUDA_UNOPTIMIZED "Only check that the memory-bound kernels compile, in a third of the time" OFF)

find_package(CUDAToolkit 12.5 REQUIRED)

# Compiles the sources as CUDA for the given list of architectures.
function(xpufuse_add_cuda_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CUDA)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 20
    CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${name} PRIVATE XPUFUSE_GPU_PLATFORM="cuda/device/platform.h")
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr --threads=0)
endfunction()

set(architectures ${XPUFUSE_CUDA_ARCHITECTURES} 90a-real)
file(GLOB_RECURSE shared_kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/gpu/*.cpp)
set(tile_kernels ${shared_kernels})
list(FILTER shared_kernels EXCLUDE REGEX "_on_tiles.cpp$")
list(FILTER tile_kernels INCLUDE REGEX "_on_tiles.cpp$")
set(tile_architectures ${architectures})
list(FILTER tile_architectures EXCLUDE REGEX "^7")
file(GLOB_RECURSE hopper_kernels CONFIGURE_DEPENDS *.cu)
list(FILTER hopper_kernels EXCLUDE REGEX "/(shared|tiles)_probe.cu$")
list(APPEND shared_kernels device/shared_probe.cu)
list(APPEND tile_kernels device/tiles_probe.cu)
xpufuse_add_cuda_objects(xpufuse_cuda_shared "${architectures}" ${shared_kernels})
xpufuse_add_cuda_objects(xpufuse_cuda_tiles "${tile_architectures}" ${tile_kernels})
target_compile_definitions(xpufuse_cuda_tiles PRIVATE
  XPUFUSE_TILES=mma XPUFUSE_GPU_TILES="cuda/device/tiles.h")
xpufuse_add_cuda_objects(xpufuse_cuda_hopper 90a-real ${hopper_kernels})

# Blackwell's binaries are assembled from sm_80's PTX, as its driver would do if it is new enough.
# That spares nvcc's front end, which takes most of the time. A binary also runs on the later GPUs of
# its major version, so these two serve sm_103 and sm_121 without family targets.
if("80" IN_LIST architectures AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  foreach(blackwell 100 120)
    if(NOT ";${architectures}" MATCHES ";${blackwell}")
      foreach(kernels xpufuse_cuda_shared xpufuse_cuda_tiles)
        target_compile_options(${kernels} PRIVATE -gencode=arch=compute_80,code=sm_${blackwell})
      endforeach()
    endif()
  endforeach()
endif()
if(XPUFUSE_CUDA_UNOPTIMIZED AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(xpufuse_cuda_shared PRIVATE --Ofast-compile=max)
endif()
if(XPUFUSE_CUDA_FAIL_ON_SPILL)
  foreach(kernels xpufuse_cuda_tiles xpufuse_cuda_hopper)
    target_compile_options(${kernels} PRIVATE
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endforeach()
endif()

# With a runtime of its own, the back end works beside any version that torch brings. A runtime
# launches only the kernels that it was linked with, so users' kernels link this library too.
add_library(xpufuse_cuda_runtime STATIC device/runtime.cpp)
target_link_libraries(xpufuse_cuda_runtime
  PRIVATE $<BUILD_INTERFACE:xpufuse_options> PUBLIC CUDA::cudart_static)

file(GLOB plans CONFIGURE_DEPENDS */plan.cpp)
add_library(xpufuse_cuda SHARED device/backend.cpp ${plans})
set_target_properties(xpufuse_cuda xpufuse_cuda_runtime PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(xpufuse_cuda PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(xpufuse_cuda PRIVATE xpufuse_options xpufuse_cuda_shared xpufuse_cuda_tiles
  xpufuse_cuda_hopper $<LINK_LIBRARY:WHOLE_ARCHIVE,xpufuse_runtime> xpufuse_cuda_runtime)
