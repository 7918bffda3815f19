// Packed sequences, and slots in a pool of states.
#pragma once

#include "src/common/call.hpp"
#include "src/common/checks.hpp"

namespace lastbit {

/// The rows of `x`, or one less than the length of `cu_seqlens` if that is given.
std::int64_t count_sequences(const Argument& x, const View& cu_seqlens);

// These two read the arrays, which must be on the CPU.

void check_offsets(const View& cu_seqlens, std::string_view whose, std::int64_t tokens);
void check_slots(const View& state_indices, std::int64_t slots, std::int64_t padding_slot);

/// `Call::protect_update` for one slot of a pool on the CPU. A negative slot is padding.
void protect_slot(Call& call, const View& pool, std::int64_t slot);

}  // namespace lastbit
