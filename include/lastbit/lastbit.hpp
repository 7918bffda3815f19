// The whole C++ API.
#pragma once

#include "lastbit/compare.hpp"
#include "lastbit/context.hpp"
#include "lastbit/conv.hpp"
#include "lastbit/float_environment.hpp"
#include "lastbit/gdn.hpp"
#include "lastbit/gdn_backward.hpp"
#include "lastbit/names.hpp"
#include "lastbit/oracle.hpp"
#include "lastbit/profile.hpp"
#include "lastbit/random.hpp"
#include "lastbit/request.hpp"
#include "lastbit/rope.hpp"
#include "lastbit/rope_tables.hpp"
#include "lastbit/simulate.hpp"
#include "lastbit/tri_inverse.hpp"
#include "lastbit/view.hpp"
