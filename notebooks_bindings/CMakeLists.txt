execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 2.12 CONFIG REQUIRED HINTS ${pybind11_hint})

file(GLOB sources CONFIGURE_DEPENDS module/*.cpp)
pybind11_add_module(_core NO_EXTRAS)
lastbit_add_together(_core module.cpp ${sources})
lastbit_configure(_core)
target_link_libraries(_core PRIVATE lastbit)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps the static CUDA runtime private, beside whichever one torch has loaded.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION lastbit COMPONENT python)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION lastbit COMPONENT python)
else()
  # In a checkout the module lands in the package, which then imports from PYTHONPATH.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/lastbit)
endif()
