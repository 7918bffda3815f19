find_package(doctest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(lastbit_tests ${test_sources})
lastbit_configure(lastbit_tests)
lastbit_use_internals(lastbit_tests)
target_link_libraries(lastbit_tests PRIVATE lastbit doctest::doctest)
target_compile_definitions(lastbit_tests PRIVATE RECORDED_DIR="${CMAKE_CURRENT_SOURCE_DIR}/recorded")
add_test(NAME doctest COMMAND lastbit_tests)
add_subdirectory(release)

# scripts/test-cpp compares what this prints on each platform.
add_executable(lastbit_hashes hashes.cpp)
lastbit_configure(lastbit_hashes)
lastbit_use_internals(lastbit_hashes)
target_link_libraries(lastbit_hashes PRIVATE lastbit doctest::doctest)

if(LASTBIT_HAS_CUDA)
  # These need a GPU, so scripts/test-gpu runs them, not ctest.
  foreach(name sweep kernels tensor_core)
    add_executable(lastbit_${name} cuda/${name}.cu)
    lastbit_configure(lastbit_${name})
    lastbit_use_internals(lastbit_${name})
    target_link_libraries(lastbit_${name} PRIVATE lastbit doctest::doctest)
  endforeach()
endif()
