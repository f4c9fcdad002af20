# The C libraries that go into the wheel.
cmake_minimum_required(VERSION 3.18)
project(tensord LANGUAGES C)

# The kernel gives the processor's name, so the build would go on to 64-bit kernels and fail obscurely in them.
if(CMAKE_SIZEOF_VOID_P EQUAL 4 AND CMAKE_SYSTEM_PROCESSOR MATCHES "64")
  message(FATAL_ERROR "tensord needs a 64-bit system. This one has a 64-bit kernel, but 32-bit programs, "
                      "as the 32-bit Raspberry Pi OS has. Install the 64-bit edition.")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

option(TENSORD_WERROR "Treat warnings as errors" OFF)
option(TENSORD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

add_compile_options(-Wall -Wextra $<$<BOOL:${TENSORD_WERROR}>:-Werror>)
# Boards run kernels with 4, 16 and 64 KiB pages.
add_link_options(LINKER:-z,max-page-size=65536)
if(TENSORD_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)

# Builds native/NAME, and installs it with the module that describes its headers to cffi.
# List each header after those that it includes.
function(add_bound_library name)
  add_subdirectory(native/${name})
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/native/${name}/ OUTPUT_VARIABLE headers)
  set(inputs ${PROJECT_SOURCE_DIR}/native/describe.py ${headers})
  set(module ${PROJECT_BINARY_DIR}/_${name}_header.py)
  add_custom_command(OUTPUT ${module} COMMAND Python::Interpreter ${inputs} ${module} DEPENDS ${inputs} VERBATIM)
  add_custom_target(${name}_header ALL DEPENDS ${module})
  install(TARGETS tensord_${name} LIBRARY DESTINATION tensord_native)
  install(FILES ${module} DESTINATION tensord_native)
endfunction()

add_bound_library(engine steps/common.h steps/quantized.h steps/products.h steps/unquantized.h engine.h)
add_bound_library(frames frames.h)
add_bound_library(vision include/vision.h)

# What `tensord service install` writes.
install(DIRECTORY packaging/systemd DESTINATION tensord_daemon)
