file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

# Eigen and Boost gain nothing from -O3 here, and take twice as long to compile under it. The wide
# floats stay apart from their callers, into which they would be inlined.
file(GLOB wide scalar/ball.cpp scalar/wide.cpp)
file(GLOB heavy gdn/backward.cpp gdn/stages.cpp inverse/*.cpp tables/*.cpp)
list(REMOVE_ITEM sources ${wide} ${heavy})
lastbit_add_together(lastbit wide.cpp ${wide} OPTIONS $<$<CONFIG:Release>:-O2>)
lastbit_add_together(lastbit heavy_oracles.cpp ${heavy} OPTIONS $<$<CONFIG:Release>:-O2>)
lastbit_add_together(lastbit oracles.cpp ${sources})
