// A tile of c stays in vector registers while its chains advance side by side, one term for each k.
#include "kernels/cpu/common/tiles.hpp"

#include <array>

#include "support/isa.hpp"

#ifdef LASTBIT_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace lastbit::cpu {
namespace {

// A register of floats. Vectors go by reference, since the callers are compiled for no set.

#ifdef LASTBIT_AVX2
struct Avx2 {
  __m256 x;
  [[LASTBIT_AVX2]] void load(const float* from) { x = _mm256_loadu_ps(from); }
  [[LASTBIT_AVX2]] void store(float* to) const { _mm256_storeu_ps(to, x); }
  [[LASTBIT_AVX2]] void add_product(float a, const Avx2& b) {
    x = _mm256_fmadd_ps(_mm256_set1_ps(a), b.x, x);
  }
};

struct Avx512 {
  __m512 x;
  [[LASTBIT_AVX512]] void load(const float* from) { x = _mm512_loadu_ps(from); }
  [[LASTBIT_AVX512]] void store(float* to) const { _mm512_storeu_ps(to, x); }
  [[LASTBIT_AVX512]] void add_product(float a, const Avx512& b) {
    x = _mm512_fmadd_ps(_mm512_set1_ps(a), b.x, x);
  }
};
#elif defined(__aarch64__)
struct Neon {
  float32x4_t x;
  void load(const float* from) { x = vld1q_f32(from); }
  void store(float* to) const { vst1q_f32(to, x); }
  void add_product(float a, const Neon& b) { x = vfmaq_n_f32(x, b.x, a); }
};
#endif

template <class Register>
constexpr int width = sizeof(Register) / sizeof(float);

/// The tile at (row, col), of `rows` rows that take `registers` each.
template <class Register, int rows, int registers>
void multiply_tile(const Block& a, const Block& b, const Block& c, int row, int col) {
  std::array<std::array<Register, registers>, rows> sums{};
  for (int k = 0; k < a.cols; ++k) {
    std::array<Register, registers> right{};
#pragma GCC unroll 4
    for (int r = 0; r < registers; ++r) right[r].load(b[k] + (col + r * width<Register>));
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int r = 0; r < registers; ++r) sums[i][r].add_product(a[row + i][k], right[r]);
    }
  }
  const Block tile = c.part(row, col, rows, registers * width<Register>);
#pragma GCC unroll 8
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (int r = 0; r < registers; ++r) sums[i][r].store(tile[i] + r * width<Register>);
  }
}

/// As many whole tiles as fit from `col` on. Returns the next column.
template <class Register, int rows, int registers>
int multiply_columns(const Block& a, const Block& b, const Block& c, int col) {
  constexpr int cols = registers * width<Register>;
  for (; col + cols <= c.cols; col += cols) {
    int row = 0;
    for (; row + rows <= c.rows; row += rows)
      multiply_tile<Register, rows, registers>(a, b, c, row, col);
    for (; row + 4 <= c.rows; row += 4) multiply_tile<Register, 4, registers>(a, b, c, row, col);
    for (; row < c.rows; ++row) multiply_tile<Register, 1, registers>(a, b, c, row, col);
  }
  return col;
}

}  // namespace

int multiply_in_tiles([[maybe_unused]] const Block& a, [[maybe_unused]] const Block& b,
                      [[maybe_unused]] const Block& c) {
  int done = 0;
#ifdef LASTBIT_AVX2
  if (chosen_isa() == Isa::avx512) {
    run_with_avx512([&] {
      done = multiply_columns<Avx512, 6, 4>(a, b, c, done);
      done = multiply_columns<Avx512, 8, 2>(a, b, c, done);
      done = multiply_columns<Avx512, 8, 1>(a, b, c, done);
    });
  } else if (chosen_isa() == Isa::avx2) {
    run_with_avx2([&] { done = multiply_columns<Avx2, 6, 2>(a, b, c, done); });
  }
#elif defined(__aarch64__)
  done = multiply_columns<Neon, 4, 4>(a, b, c, done);
#endif
  return done;
}

}  // namespace lastbit::cpu
