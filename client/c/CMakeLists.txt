# libtensord, and the libraries that are built on it. docs/howto/c.md says how to build and use them.
cmake_minimum_required(VERSION 3.18)

# One release number serves the whole repository.
file(STRINGS ../../pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(libtensord VERSION ${version} LANGUAGES C)

option(TENSORD_NNRT "Build NNRt's C API" OFF)
option(TENSORD_GSTREAMER "Build the GStreamer element" OFF)
option(TENSORD_WERROR "Treat warnings as errors" OFF)
set(TENSORD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

add_compile_options(-Wall -Wextra $<$<BOOL:${TENSORD_WERROR}>:-Werror>)
# Boards run kernels with 4, 16 and 64 KiB pages.
add_link_options(LINKER:-z,max-page-size=65536)
if(TENSORD_SANITIZE)
  add_compile_options(-g -fno-omit-frame-pointer -fsanitize=${TENSORD_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TENSORD_SANITIZE})
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(ZMQ REQUIRED libzmq>=4.2)
pkg_check_modules(JANSSON REQUIRED jansson>=2.11)

add_subdirectory(../../native/vision vision)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(tensord SHARED ${sources})
add_library(tensord::tensord ALIAS tensord)
set_target_properties(tensord PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_compile_definitions(tensord PRIVATE _GNU_SOURCE _FILE_OFFSET_BITS=64 RELEASE="${PROJECT_VERSION}")
# Unloading would take libzmq from under its threads, if a plug-in that uses us left a runtime open.
target_link_options(tensord PRIVATE LINKER:-z,nodelete)
target_include_directories(
  tensord
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src ${ZMQ_INCLUDEDIR} ${JANSSON_INCLUDEDIR})
target_link_libraries(tensord PRIVATE tensord_vision ${ZMQ_LINK_LIBRARIES} ${JANSSON_LINK_LIBRARIES} Threads::Threads m)

# The package files find the rest from where they lie, so they hold under any `cmake --install --prefix`.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensord)
file(RELATIVE_PATH includedir_from_libdir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensord.pc.in tensord.pc @ONLY)
write_basic_package_version_file(tensord-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS tensord EXPORT tensord LIBRARY COMPONENT runtime NAMELINK_COMPONENT development)
install(FILES include/tensord.h TYPE INCLUDE COMPONENT development)
install(FILES ${PROJECT_BINARY_DIR}/tensord.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)
install(FILES ${PROJECT_BINARY_DIR}/tensord-config-version.cmake DESTINATION ${package_dir} COMPONENT development)
install(EXPORT tensord NAMESPACE tensord:: FILE tensord-config.cmake DESTINATION ${package_dir} COMPONENT development)

if(TENSORD_NNRT)
  add_subdirectory(nnrt)
endif()
if(TENSORD_GSTREAMER)
  add_subdirectory(../gstreamer gstreamer)
endif()
