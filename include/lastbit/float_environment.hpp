// A guard against the host's floating-point settings. Every function of lastbit holds one.
#pragma once

#include <cfenv>

namespace lastbit {

/// For its lifetime this thread rounds to nearest, keeps subnormals and traps nothing. The
/// thread's own settings and flags come back afterwards.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

 private:
  std::fenv_t saved_{};
};

}  // namespace lastbit
