// Picks the instruction set at run time, so that one build runs on any CPU. Contraction is off and
// no sum is reassociated, so every instruction set gives the same bits.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#if defined(__x86_64__) && defined(__GNUC__)
#define LASTBIT_AVX2 gnu::target("avx2,fma")
#define LASTBIT_AVX512 gnu::target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#endif

namespace lastbit {

/// On 64-bit Arm, the baseline includes NEON.
enum class Isa : std::uint8_t { baseline, avx2, avx512 };

#ifdef LASTBIT_AVX2

/// LASTBIT_CPU_ISA=baseline or avx2 sets a limit, which is how the tests reach the other paths.
inline Isa chosen_isa() {
  static const Isa chosen = [] {
    const char* text = std::getenv("LASTBIT_CPU_ISA");
    const std::string_view limit = text == nullptr ? "" : text;
    if (limit == "baseline" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
      return Isa::baseline;
    }
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 && limit != "avx2" ? Isa::avx512 : Isa::avx2;
  }();
  return chosen;
}

template <class Loop>
[[LASTBIT_AVX2, gnu::flatten, gnu::noinline]] void run_with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
[[LASTBIT_AVX512, gnu::flatten, gnu::noinline]] void run_with_avx512(const Loop& loop) {
  loop();
}

/// Runs `loop`, with all that it calls inlined and compiled for the best instruction set at hand.
template <class Loop>
void vectorised(const Loop& loop) {
  switch (chosen_isa()) {
    case Isa::avx512: return run_with_avx512(loop);
    case Isa::avx2: return run_with_avx2(loop);
    case Isa::baseline: return loop();
  }
}

#else

inline Isa chosen_isa() { return Isa::baseline; }

template <class Loop>
void vectorised(const Loop& loop) {
  loop();
}

#endif

}  // namespace lastbit
