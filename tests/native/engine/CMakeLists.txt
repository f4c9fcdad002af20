# The engine, built as for the wheel, behind a program that replays plans.
cmake_minimum_required(VERSION 3.18)
project(replay LANGUAGES C)

set(CMAKE_C_STANDARD 11)
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(../../../native/engine engine)
add_executable(replay replay.c)
target_link_libraries(replay PRIVATE tensord_engine)

option(EMULATE_X86 "Run the AVX-512 and AVX-VNNI kernels on AVX2" OFF)
if(EMULATE_X86)
  set(engine ${CMAKE_CURRENT_SOURCE_DIR}/../../../native/engine)
  set_source_files_properties(
    ${engine}/instruction_sets.c ${engine}/kernels/x86/avx512.c ${engine}/kernels/x86/avxvnni.c
    ${engine}/kernels/floats/avx512.c
    TARGET_DIRECTORY tensord_engine
    PROPERTIES COMPILE_OPTIONS "-Og;-mavx2;-w;-Wno-psabi;-include;${CMAKE_CURRENT_SOURCE_DIR}/emulated_x86.h")
  # The wide kernels for floats must still be chosen, though the file is built for AVX2.
  set_source_files_properties(${engine}/kernels/x86/avx512.c TARGET_DIRECTORY tensord_engine
    PROPERTIES COMPILE_DEFINITIONS td_avx2_floats=td_avx512_floats)
endif()
