#include "lastbit/context.hpp"
#include "support/isa.hpp"

namespace lastbit {

std::string_view version() { return LASTBIT_VERSION; }

bool built_with_cuda() { return LASTBIT_HAS_CUDA != 0; }

std::string_view cpu_instruction_set() { return use_avx2() ? "avx2" : "baseline"; }

}  // namespace lastbit
