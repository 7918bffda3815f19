#include "src/common/sequences.hpp"

#include <unordered_set>

#include "support/index.hpp"

namespace lastbit {

Index count_sequences(const Argument& x, const View& cu_seqlens) {
  if (!cu_seqlens.given()) return x.view.shape[0];
  if (cu_seqlens.ndim != 1 || cu_seqlens.shape[0] == 0) {
    fail("cu_seqlens: got shape ", shape_of(cu_seqlens), ", wanted [sequences + 1]");
  }
  if (x.view.shape[0] != 1) {
    fail(x.name, ": got a batch of ", x.view.shape[0], ", wanted 1 with cu_seqlens");
  }
  return cu_seqlens.shape[0] - 1;
}

void check_offsets(const View& cu_seqlens, std::string_view whose, Index tokens) {
  Index previous = 0;
  for (Index i = 0; i < cu_seqlens.shape[0]; ++i) {
    const Index value = load_index(cu_seqlens, cu_seqlens.offset(i));
    const bool last = i + 1 == cu_seqlens.shape[0];
    if (value < previous || value > tokens || (i == 0 && value != 0) || (last && value != tokens)) {
      fail("cu_seqlens: got ", value, " at index ", i, ", wanted offsets that rise from 0 to the ",
           tokens, " tokens of ", whose);
    }
    previous = value;
  }
}

void check_slots(const View& state_indices, Index slots, Index padding_slot) {
  std::unordered_set<Index> seen;
  for (Index i = 0; i < state_indices.size(); ++i) {
    const Index slot = load_index(state_indices, state_indices.flat_offset(i, state_indices.ndim));
    if (slot < 0 || slot == padding_slot) continue;
    if (slot >= slots) {
      fail("state_indices: got ", slot, " at index ", i, ", wanted less than the pool's ", slots,
           " slots, or a negative number for padding");
    }
    if (!seen.insert(slot).second) {
      fail("state_indices: got slot ", slot, " twice, wanted each slot once");
    }
  }
}

void protect_slot(Call& call, const View& pool, Index slot) {
  if (slot < 0 || pool.size() == 0) return;
  View one = pool;
  one.data = elements<char>(pool) + pool.offset(slot) * size_of(pool.dtype);
  one.shape[0] = 1;
  call.protect_update(one, one);
}

}  // namespace lastbit
