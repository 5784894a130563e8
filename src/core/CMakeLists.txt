file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(xpufuse_core STATIC ${sources})
target_include_directories(xpufuse_core PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(xpufuse_core PRIVATE xpufuse_options)
