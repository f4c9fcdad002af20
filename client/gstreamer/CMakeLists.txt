# The GStreamer plugin. It is a part of client/c's build; docs/howto/gstreamer.md describes it.

pkg_check_modules(GSTREAMER REQUIRED IMPORTED_TARGET gstreamer-1.0>=1.20 gstreamer-base-1.0 gstreamer-video-1.0)
pkg_check_modules(GSTREAMER_ANALYTICS IMPORTED_TARGET gstreamer-analytics-1.0>=1.24)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(gsttensord MODULE ${sources})
set_target_properties(gsttensord PROPERTIES INSTALL_RPATH $ORIGIN/..)
target_compile_definitions(gsttensord PRIVATE PACKAGE="tensord" RELEASE="${PROJECT_VERSION}")
target_link_libraries(gsttensord PRIVATE tensord PkgConfig::GSTREAMER)
if(GSTREAMER_ANALYTICS_FOUND)
  target_compile_definitions(gsttensord PRIVATE HAVE_ANALYTICS)
  target_link_libraries(gsttensord PRIVATE PkgConfig::GSTREAMER_ANALYTICS)
endif()

install(TARGETS gsttensord LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/gstreamer-1.0 COMPONENT gstreamer)
