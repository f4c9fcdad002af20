# The C libraries that go into the wheel.
cmake_minimum_required(VERSION 3.18)
project(tensord LANGUAGES C)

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

add_subdirectory(native/engine)
add_subdirectory(native/frames)
add_subdirectory(native/vision)

# What `tensord service install` writes.
install(DIRECTORY packaging/systemd DESTINATION tensord_daemon)
