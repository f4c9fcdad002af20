# The rules for fitting frames and reading outputs. The wheel has them as a library of their own, for the Python
# client and the daemon, and libtensord has them built in.
set(sources
    classes.c detect.c fit.c grid.c masks.c ranking.c refusal.c scan.c table.c
    heads/choose.c heads/detr.c heads/distributions.c heads/lists.c heads/movenet.c heads/recognize.c heads/yolo.c)

if(PROJECT_NAME STREQUAL "libtensord")
  add_library(tensord_vision OBJECT ${sources})
  set_target_properties(tensord_vision PROPERTIES POSITION_INDEPENDENT_CODE ON)
else()
  add_library(tensord_vision SHARED ${sources})
  target_compile_definitions(tensord_vision PRIVATE VISION_SHARED)
  target_link_libraries(tensord_vision PRIVATE m)
endif()

target_include_directories(tensord_vision PUBLIC include PRIVATE .)
# A fused multiply-add rounds differently, and both builds must give the same answers. Without traps, the compiler
# may vectorise comparisons of floats.
target_compile_options(tensord_vision PRIVATE -ffp-contract=off -fno-trapping-math $<$<CONFIG:Release>:-O3>)
