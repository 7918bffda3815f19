# Flags for all of the project's own code. The floating-point ones are part of the arithmetic: they
# come after the user's flags, and forbid contraction and fast math.
function(lastbit_configure target)
  set(warnings -Wall -Wextra $<$<BOOL:${LASTBIT_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${warnings};-fno-fast-math;-ffp-contract=off;-fno-math-errno>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=false;--prec-div=true;--expt-relaxed-constexpr>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-ffp-contract=off>")
  if(LASTBIT_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
    target_link_options(${target} PUBLIC ${sanitizers})
  endif()
endfunction()

# For the library, and for tests that look inside it.
function(lastbit_use_internals target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE ${LASTBIT_EIGEN_DIR} ${LASTBIT_BOOST_DIR})
  # Without its own packet code Eigen adds in one order on every CPU. The renamed namespace keeps
  # that setting apart from an Eigen that the user's program links.
  target_compile_definitions(${target} PRIVATE
    LASTBIT_HAS_CUDA=${LASTBIT_HAS_CUDA} EIGEN_DONT_VECTORIZE Eigen=LastbitEigen)
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    # Boost before 1.81 does not know that libc++ has dropped std::unary_function.
    target_compile_definitions(${target} PRIVATE BOOST_NO_CXX98_FUNCTION_BASE=)
  endif()
endfunction()
