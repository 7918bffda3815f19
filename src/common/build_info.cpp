#include "lastbit/context.hpp"
#include "lastbit/names.hpp"
#include "support/isa.hpp"

namespace lastbit {

std::string_view version() { return LASTBIT_VERSION; }

bool built_with_cuda() { return LASTBIT_HAS_CUDA != 0; }

std::string_view cpu_instruction_set() {
  return name_table("baseline", "avx2", "avx512")[static_cast<std::size_t>(chosen_isa())];
}

}  // namespace lastbit
