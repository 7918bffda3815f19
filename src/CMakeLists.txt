file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lastbit_add_together(lastbit src.cpp ${sources})
