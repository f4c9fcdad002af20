# The engine that runs quantized models.
add_library(tensord_engine SHARED
  engine.c
  instruction_sets.c
  team.c
  kernels/portable.c
  operators/convolution.c
  operators/copy.c
  operators/detection.c
  operators/elementwise.c
  operators/reduction.c
  operators/resize.c
)

# Only these files may use more than the architecture's baseline; instruction_sets.c says where they run.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(tensord_engine PRIVATE kernels/avx2.c kernels/avx512.c)
  set_source_files_properties(kernels/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2")
  set_source_files_properties(kernels/avx512.c PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vl;-mavx512vbmi;-mavx512vnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(tensord_engine PRIVATE kernels/neon.c kernels/neondot.c)
  set_source_files_properties(kernels/neondot.c PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

find_package(Threads REQUIRED)
target_include_directories(tensord_engine PUBLIC .)
# A fused multiply-add rounds once where the reference rounds twice. Nothing reads the
# floating-point exception flags, and comparisons are vectorized only if the compiler knows that.
target_compile_options(tensord_engine PRIVATE -ffp-contract=off -fno-trapping-math)
target_compile_definitions(tensord_engine PRIVATE _GNU_SOURCE)
target_link_libraries(tensord_engine PRIVATE Threads::Threads m)

# The binding reads its declarations from engine.h.
install(TARGETS tensord_engine LIBRARY DESTINATION tensord_native)
install(FILES engine.h DESTINATION tensord_native)
