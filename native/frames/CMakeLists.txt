# The pass from a camera frame to a model's input.
add_library(tensord_frames SHARED color.c convert.c motion.c record.c taps.c rows/plain.c)

# A fused multiply-add rounds differently, and every instruction set must give the same bytes.
target_compile_options(tensord_frames PRIVATE -ffp-contract=off)
target_link_libraries(tensord_frames PRIVATE m)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(tensord_frames PRIVATE rows/avx2.c)
  set_source_files_properties(rows/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(tensord_frames PRIVATE rows/neon.c)
endif()
