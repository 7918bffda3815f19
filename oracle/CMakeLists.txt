file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(lastbit PRIVATE ${sources})

# Eigen and Boost gain nothing from -O3 here, and take twice as long to compile under it.
set_source_files_properties(
  gdn/backward.cpp gdn/stages.cpp inverse/inverse.cpp scalar/ball.cpp scalar/wide.cpp tables/tables.cpp
  TARGET_DIRECTORY lastbit PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
