#include "kernels/cpu/common/tensor_product.hpp"

#include "kernels/arith/tensor_core.hpp"
#include "support/isa.hpp"

namespace lastbit::cpu {
namespace {

namespace core = arith::tensor_core;
using Row = core::Operands<lane_count>;

/// a's rows, one after another.
template <class T>
void decode_left(const Block& a, core::Operand* to) {
  for (int i = 0; i < a.rows; ++i) {
    for (int k = 0; k < a.cols; ++k) *to++ = core::decode<T>(a[i][k]);
  }
}

template <class T>
void decode_right(const Block& b, Row* to) {
  for (int k = 0; k < b.rows; ++k) {
    for (int j = 0; j < b.cols; ++j) {
      const core::Operand x = core::decode<T>(b[k][j]);
      to[k].significands[j] = x.significand;
      to[k].exponents[j] = x.exponent;
    }
  }
}

void add_row(std::span<const core::Operand> a, std::span<const Row> b, std::size_t group, float* c,
             int cols) {
  std::array<float, lane_count> sums{};
  std::copy_n(c, cols, sums.data());
  vectorised([&] {
    for (std::size_t k = 0; k < a.size(); k += group) {
      const std::size_t count = std::min(group, a.size() - k);
      core::add_group<lane_count>(a.subspan(k, count), b.subspan(k, count), sums);
    }
  });
  std::copy_n(sums.data(), cols, c);
}

template <class T>
void add_product(const Block& a, const Block& b, const Block& c) {
  const auto depth = static_cast<std::size_t>(a.cols);
  std::vector<core::Operand> left(a.rows * depth);
  std::vector<Row> right(depth);
  vectorised([&] { decode_left<T>(a, left.data()); });
  for (int col = 0; col < c.cols; col += lane_count) {
    const int cols = std::min(lane_count, c.cols - col);
    vectorised([&] { decode_right<T>(b.part(0, col, b.rows, cols), right.data()); });
    for (int i = 0; i < c.rows; ++i) {
      add_row(std::span(left).subspan(i * depth, depth), right, core::group_size<T>, c[i] + col,
              cols);
    }
  }
}

}  // namespace

void add_tensor_product(Format operands, const Block& a, const Block& b, const Block& c) {
  if (operands == Format::bfloat16) return add_product<arith::BFloat16>(a, b, c);
  if (operands == Format::float16) return add_product<arith::Float16>(a, b, c);
  add_product<arith::TensorFloat32>(a, b, c);
}

}  // namespace lastbit::cpu
