// What the oracles' entry points share. No Eigen or Boost type shows in their headers.
#pragma once

#include "lastbit/request.hpp"
#include "support/index.hpp"

namespace lastbit::oracle {

/// Where one result goes, and where its error estimate goes if one is wanted.
struct Target {
  View value{};
  View error{};
};

}  // namespace lastbit::oracle
