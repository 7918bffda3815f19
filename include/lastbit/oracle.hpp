// The oracles of RoPE, the gated delta rule, its inverse and its convolution. Each op's own header
// declares them, and request.hpp says what an oracle is.
#pragma once

#include "lastbit/conv.hpp"
#include "lastbit/gdn.hpp"
#include "lastbit/request.hpp"
#include "lastbit/rope.hpp"
#include "lastbit/simulate.hpp"
#include "lastbit/tri_inverse.hpp"
