file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
target_sources(lastbit PRIVATE ${sources})
target_link_libraries(lastbit PRIVATE CUDA::cudart_static)
