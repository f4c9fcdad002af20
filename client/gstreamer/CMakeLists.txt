# The GStreamer plugin. It is a part of client/c's build; docs/gstreamer.md describes it.

pkg_check_modules(GSTREAMER REQUIRED IMPORTED_TARGET gstreamer-1.0>=1.20 gstreamer-video-1.0)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(gsttensord MODULE ${sources})
set_target_properties(gsttensord PROPERTIES INSTALL_RPATH $ORIGIN/..)
target_compile_definitions(gsttensord PRIVATE PACKAGE="tensord" RELEASE="${PROJECT_VERSION}")
target_link_libraries(gsttensord PRIVATE tensord PkgConfig::GSTREAMER)

install(TARGETS gsttensord LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/gstreamer-1.0 COMPONENT gstreamer)
