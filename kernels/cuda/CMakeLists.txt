file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS gdn/fla/*.cu)
list(REMOVE_ITEM sources ${hopper_sources})

# `wgmma` exists on sm_90a alone, so these files ignore the build's architectures. The library
# refuses to launch them on any other GPU.
add_library(lastbit_hopper OBJECT)
lastbit_add_by_folder(lastbit_hopper cu ${hopper_sources})
lastbit_configure(lastbit_hopper)
lastbit_use_internals(lastbit_hopper)
target_include_directories(lastbit_hopper PRIVATE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(lastbit_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(lastbit_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)

lastbit_add_by_folder(lastbit cu ${sources})
target_sources(lastbit PRIVATE $<TARGET_OBJECTS:lastbit_hopper>)
target_link_libraries(lastbit PRIVATE CUDA::cudart_static)
