# Where the `libraries` look for Intel's runtime, and their place in the Python package.
option(XPUFUSE_RELOCATABLE "Keep this machine's folders out of the Intel back end, for a wheel" OFF)
set(XPUFUSE_RUNTIME_DIR "" CACHE PATH "Where the runtime is, if torch is in another environment")
set(XPUFUSE_SECOND_ICPX "" CACHE FILEPATH "The icpx of another year, to build for its runtime too")
set(XPUFUSE_SECOND_ONEDNN "" CACHE PATH "The prefix of that year's oneDNN")

# <prefix>/lib, where Intel's wheels install, as seen from site-packages/xpufuse/sycl-YEAR.
set(search_path $ORIGIN/../../../..)
if(NOT XPUFUSE_RELOCATABLE)
  list(APPEND search_path ${XPUFUSE_RUNTIME_DIR} ${runtime_folders})
endif()
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "${search_path}")
# A user's program needs the same runtime.
list(JOIN runtime_folders ":" folders)
target_link_options(xpufuse_sycl INTERFACE $<INSTALL_INTERFACE:LINKER:-rpath=${folders}>)

if(NOT SKBUILD)
  return()
endif()

# Python chooses among these folders by build.json, without loading a library.
file(CONFIGURE OUTPUT build.json
  CONTENT "{\"compiler\": \"${compiler_version}\", \"gpus\": ${gpus_json}}\n")
set(place DESTINATION xpufuse/sycl-${sycl_abi} COMPONENT sycl)
install(TARGETS ${libraries} LIBRARY ${place})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/build.json ${place})

# This same project, of which only those libraries are built.
if(XPUFUSE_SECOND_ICPX)
  include(ExternalProject)
  set(folder ${PROJECT_BINARY_DIR}/second)
  xpufuse_write_settings(${folder}/settings.cmake)
  ExternalProject_Add(xpufuse_sycl_second SOURCE_DIR ${PROJECT_SOURCE_DIR} BINARY_DIR ${folder}
    CMAKE_ARGS -C ${folder}/settings.cmake -DXPUFUSE_TESTS=OFF -DXPUFUSE_CPU=OFF -DXPUFUSE_CUDA=OFF
      -DXPUFUSE_ICPX=${XPUFUSE_SECOND_ICPX} -DXPUFUSE_ONEDNN=${XPUFUSE_SECOND_ONEDNN}
      -DXPUFUSE_SECOND_ICPX=
    BUILD_COMMAND ${CMAKE_COMMAND} --build ${folder} --target xpufuse_sycl
    BUILD_ALWAYS ON USES_TERMINAL_BUILD ON INSTALL_COMMAND "" DEPENDS xpufuse_sycl)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND \"${CMAKE_COMMAND}\"
    --install \"${folder}\" --component sycl --strip --prefix \"\${CMAKE_INSTALL_PREFIX}\")")
endif()
