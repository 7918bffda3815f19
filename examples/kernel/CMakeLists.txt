cmake_minimum_required(VERSION 3.22)
project(my_kernels LANGUAGES C)

# Only the header is needed. With the wheel, pass -DCMAKE_INCLUDE_PATH=<lastbit.get_include()>.
find_path(LASTBIT_INCLUDE lastbit/kernel.h REQUIRED)

add_library(mine SHARED mine.c)
set_target_properties(mine PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_include_directories(mine PRIVATE ${LASTBIT_INCLUDE})
target_link_libraries(mine PRIVATE m)
