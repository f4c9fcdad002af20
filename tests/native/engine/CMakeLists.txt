# The engine, built as for the wheel, behind a program that replays plans.
cmake_minimum_required(VERSION 3.18)
project(replay LANGUAGES C)

set(CMAKE_C_STANDARD 11)
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(../../../native/engine engine)
add_executable(replay replay.c)
target_link_libraries(replay PRIVATE tensord_engine)
