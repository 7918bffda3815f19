# Programs written against the release, linked with today's library.
enable_language(C)
add_executable(lastbit_released_c program.c)
set_target_properties(lastbit_released_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_executable(lastbit_released_cpp program.cpp)

foreach(name released_c released_cpp)
  lastbit_configure(lastbit_${name})
  target_link_libraries(lastbit_${name} PRIVATE lastbit)
  add_test(NAME ${name} COMMAND lastbit_${name})
endforeach()

# Shows that program.cpp uses nothing newer than the release.
add_library(lastbit_released_headers OBJECT program.cpp)
target_include_directories(lastbit_released_headers PRIVATE 0.1.0/include)
