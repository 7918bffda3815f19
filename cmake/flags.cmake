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

# Adds sources to a target. Under LASTBIT_UNITY they are one translation unit, so that the headers
# they share are parsed once; names in their anonymous namespaces must therefore differ. CMake's own
# unity builds leave out CUDA before 3.31, and any file with OPTIONS.
function(lastbit_add_together target unit)
  cmake_parse_arguments(PARSE_ARGV 2 "" "" "" OPTIONS)
  set(sources ${_UNPARSED_ARGUMENTS})
  if(LASTBIT_UNITY)
    list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n")
    string(JOIN "" text ${sources})
    set(sources ${PROJECT_BINARY_DIR}/unity/${unit})
    file(CONFIGURE OUTPUT ${sources} CONTENT "${text}")
  endif()
  target_sources(${target} PRIVATE ${sources})
  if(_OPTIONS)
    set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${_OPTIONS})
  endif()
endfunction()

# The same for the files of each folder.
function(lastbit_add_by_folder target extension)
  cmake_parse_arguments(PARSE_ARGV 2 "" "" "" OPTIONS)
  list(TRANSFORM _UNPARSED_ARGUMENTS REPLACE "/[^/]+$" "" OUTPUT_VARIABLE folders)
  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    file(GLOB sources ${folder}/*.${extension})
    file(RELATIVE_PATH unit ${PROJECT_SOURCE_DIR} ${folder})
    lastbit_add_together(${target} ${unit}.${extension} ${sources} OPTIONS ${_OPTIONS})
  endforeach()
endfunction()
