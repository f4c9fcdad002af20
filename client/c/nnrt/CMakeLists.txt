# NNRt's C API. docs/howto/nnrt.md describes it.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(neural_network_runtime SHARED ${sources})
set_target_properties(
  neural_network_runtime
  PROPERTIES VERSION ${PROJECT_VERSION}
             SOVERSION 0
             # NNRt's declarations carry no attribute, so the version script says what is public.
             C_VISIBILITY_PRESET default
             LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
             INSTALL_RPATH $ORIGIN)
target_compile_definitions(neural_network_runtime PRIVATE _GNU_SOURCE _FILE_OFFSET_BITS=64)
target_include_directories(
  neural_network_runtime
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(neural_network_runtime PRIVATE tensord Threads::Threads)
# nodelete: the thread of an executor that its own callback destroyed can outlast a dlclose.
target_link_options(neural_network_runtime PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:-z,nodelete)

# NNRt has two libraries. Here one holds every function and answers to both names, so no private interface runs
# between two files that could be of different releases.
set(core ${PROJECT_BINARY_DIR}/libneural_network_core.so)
add_custom_command(
  TARGET neural_network_runtime POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_SONAME_FILE_NAME:neural_network_runtime> ${core})

configure_file(neural_network_runtime.pc.in neural_network_runtime.pc @ONLY)

# Programs for OpenHarmony dlopen the names without a version, so those go with the library.
install(TARGETS neural_network_runtime LIBRARY COMPONENT nnrt)
install(FILES ${core} TYPE LIB COMPONENT nnrt)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT nnrt-development)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/neural_network_runtime.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT nnrt-development)
