file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# No wide vector crosses the library's boundary, so GCC's notes on their ABI do not apply.
lastbit_add_by_folder(lastbit cpp ${sources} OPTIONS -Wno-psabi)
