find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)

# For a wheel that serves every Python, nanobind's own library comes from the nanobind-backend
# package. With an empty wheel.py-api, it is linked in.
if(SKBUILD_SABI_VERSION)
  find_package(nanobind 3 CONFIG REQUIRED)
  # The package's name becomes a macro, in which clang-tidy would read a hyphen as a minus.
  set(nanobind_mode BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend)
else()
  find_package(nanobind CONFIG REQUIRED)
endif()

function(xpufuse_add_module name)
  # nanobind's own library, if this call makes it, compiles in half the time as one file.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  nanobind_add_module(_${name} NB_DOMAIN xpufuse_${name} NB_SUPPRESS_WARNINGS NOMINSIZE
    ${nanobind_mode} ${name}_module.cpp ${ARGN})
  target_link_libraries(_${name} PRIVATE xpufuse_options)
  set_target_properties(_${name} PROPERTIES UNITY_BUILD OFF
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
  install(TARGETS _${name} LIBRARY DESTINATION xpufuse)
endfunction()

# xpufuse._plans needs no back end, so importing it loads no GPU runtime.
xpufuse_add_module(plans)
target_link_libraries(_plans PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(_plans PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

foreach(backend cpu sycl cuda)
  if(TARGET xpufuse_${backend})
    xpufuse_add_module(${backend} operators.cpp)
    target_link_libraries(_${backend} PRIVATE xpufuse_${backend})
    # A module finds its library beside it. Intel's has one for each runtime, and Python loads the
    # right one first.
    if(NOT backend STREQUAL "sycl")
      install(TARGETS xpufuse_${backend} LIBRARY DESTINATION xpufuse)
    endif()
  endif()
endforeach()
