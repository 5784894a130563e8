# An AUTO back end is this same project, built in a folder of its own with only that back end ON.
# So no failure to configure, compile or link it can stop the main build.

# Writes the user's and the installer's settings, as an initial cache.
function(xpufuse_write_settings path)
  get_directory_property(names CACHE_VARIABLES)
  foreach(name IN LISTS names)
    get_property(type CACHE ${name} PROPERTY TYPE)
    if(NOT type MATCHES "INTERNAL|STATIC")
      string(APPEND settings "set(${name} [===[${${name}}]===] CACHE ${type} \"\" FORCE)\n")
    endif()
  endforeach()
  file(WRITE ${path} "${settings}")
endfunction()

function(xpufuse_try_backend backend)
  message(STATUS "The ${backend} back end has a compiler, and will be tried")
  set(folder ${PROJECT_BINARY_DIR}/optional/${backend})
  xpufuse_write_settings(${folder}/settings.cmake)
  add_custom_target(xpufuse_try_${backend} ALL USES_TERMINAL VERBATIM
    COMMAND ${CMAKE_COMMAND} -Dbackend=${backend} -Dsource=${PROJECT_SOURCE_DIR} -Dfolder=${folder}
      -Dgenerator=${CMAKE_GENERATOR} -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/build.cmake)
  # Each build fills the cores, and two at once could run out of memory.
  if(TARGET xpufuse_cpu)
    add_dependencies(xpufuse_try_${backend} xpufuse_cpu)
  endif()

  install(CODE "if(EXISTS \"${folder}/built\")
    include(\"${folder}/cmake_install.cmake\")
  endif()" ALL_COMPONENTS)
  if(SKBUILD)
    install(FILES ${folder}/_${backend}.py ${folder}/${backend}-build.log DESTINATION xpufuse
      OPTIONAL)
  endif()
endfunction()
