// An x86 core leaves each subnormal product to microcode, at the cost of some hundred others.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lastbit::cpu {

/// If `wanted`, this thread's subnormal results are zero for its lifetime. It does nothing on other
/// processors than x86, which have no such cost.
class FlushSubnormals {
 public:
  explicit FlushSubnormals(bool wanted) { set(wanted); }
  ~FlushSubnormals() { set(false); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  static void set([[maybe_unused]] bool on) {
#ifdef __x86_64__
    _MM_SET_FLUSH_ZERO_MODE(on ? _MM_FLUSH_ZERO_ON : _MM_FLUSH_ZERO_OFF);
#endif
  }
};

}  // namespace lastbit::cpu
