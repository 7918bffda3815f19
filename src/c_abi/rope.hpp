// RoPE's arguments, which RoPE from positions takes too.
#pragma once

#include "lastbit/rope.hpp"
#include "src/c_abi/common.hpp"

namespace lastbit::c_abi {

lastbit_rope_args read_rope_args(std::string_view name, const lastbit_rope_args* given);

RopeRecipe recipe_of(const lastbit_rope_args& args);

}  // namespace lastbit::c_abi
