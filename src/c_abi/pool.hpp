// The fields that declare a pool of states, in each struct that has them.
#pragma once

#include "lastbit/gdn.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {

static_assert(numbered(StateLayout::vk, LASTBIT_STATE_VK));

template <class Args>
PoolFormat pool_of(const Args& args) {
  PoolFormat pool{.layout = require_enum<StateLayout>("state_layout", args.state_layout)};
  if (args.state_dtype < 0 || args.state_dtype > LASTBIT_FLOAT32) {
    fail("state_dtype: got ", args.state_dtype, ", wanted 0 to ", LASTBIT_FLOAT32);
  }
  if (args.state_dtype != 0) pool.dtype = static_cast<DType>(args.state_dtype - LASTBIT_BFLOAT16);
  if (args.padding_slot != nullptr) pool.padding_slot = *args.padding_slot;
  return pool;
}

}  // namespace lastbit::c_abi
