// RoPE's records, for the bindings that share them.
#pragma once

#include "arguments.hpp"
#include "lastbit/rope.hpp"

namespace lastbit::python {

RopeRecipe rope_recipe_of(Record recipe);

}  // namespace lastbit::python
