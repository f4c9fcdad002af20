# The engine that runs quantized models.
add_library(tensord_engine SHARED
  engine.c
  instruction_sets.c
  team.c
  kernels/floats/baseline.c
  kernels/portable.c
  operators/band.c
  operators/bars.c
  operators/convolution.c
  operators/copy.c
  operators/detection.c
  operators/elementwise.c
  operators/floats.c
  operators/indexing.c
  operators/integers.c
  operators/matmul.c
  operators/reduction.c
  operators/resize.c
  operators/winograd.c
)

# Only these files may use more than the architecture's baseline; instruction_sets.c says where they run.
function(add_kernels file)
  target_sources(tensord_engine PRIVATE kernels/${file})
  set_source_files_properties(kernels/${file} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_kernels(floats/avx2.c -mavx2)
  add_kernels(floats/avx512.c -mavx512f -mavx512bw -mavx512vl)
  add_kernels(x86/avx2.c -mavx2)
  add_kernels(x86/avxvnni.c -mavx2)
  add_kernels(x86/avx512.c -mavx512f -mavx512bw -mavx512vl -mavx512vbmi -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(arm/neon.c)
  add_kernels(arm/neondot.c -march=armv8.2-a+dotprod)
  add_kernels(arm/neoni8mm.c -march=armv8.2-a+dotprod+i8mm)
endif()

find_package(Threads REQUIRED)
target_include_directories(tensord_engine PUBLIC .)
# A fused multiply-add rounds once where the reference rounds twice. Nothing reads the
# floating-point exception flags or errno, and comparisons and roots are vectorized only if the compiler knows that.
target_compile_options(tensord_engine PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)
target_compile_definitions(tensord_engine PRIVATE _GNU_SOURCE)
target_link_libraries(tensord_engine PRIVATE Threads::Threads m)
