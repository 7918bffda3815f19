#include "kernels/cpu/common/matrix.hpp"

#include "kernels/arith/formats.hpp"
#include "kernels/cpu/common/tensor_product.hpp"
#include "kernels/cpu/common/tiles.hpp"
#include "support/isa.hpp"

namespace lastbit::cpu {
namespace {

template <class Visit>
void with_format(Format format, const Visit& visit) {
  switch (format) {
    case Format::float32: return visit(std::type_identity<float>{});
    case Format::tf32: return visit(std::type_identity<arith::TensorFloat32>{});
    case Format::float16: return visit(std::type_identity<arith::Float16>{});
    case Format::bfloat16: return visit(std::type_identity<arith::BFloat16>{});
  }
}

/// The definition: every element's chain advances by one term for each k.
template <class Accumulator>
void multiply_plainly(const Block& a, const Block& b, const Block& c) {
  vectorised([=] {
    for (int i = 0; i < c.rows; ++i) {
      float* sums = c[i];
      std::fill_n(sums, c.cols, 0.0F);
      for (int k = 0; k < a.cols; ++k) {
        const float left = a[i][k];
        const float* right = b[k];
        for (int j = 0; j < c.cols; ++j) {
          sums[j] = arith::round_to<Accumulator>(arith::fma_rn(left, right[j], sums[j]));
        }
      }
    }
  });
}

void multiply_as_given(const Block& a, const Block& b, const Block& c, Format accumulate) {
  const int done = accumulate == Format::float32 ? multiply_in_tiles(a, b, c) : 0;
  if (done == c.cols) return;
  with_format(accumulate, [&]<class T>(std::type_identity<T>) {
    multiply_plainly<T>(a, b.part(0, done, b.rows, c.cols - done),
                        c.part(0, done, c.rows, c.cols - done));
  });
}

}  // namespace

void load_row(const View& view, Index offset, Index stride, Index count, float* to) {
  if (count == 0) return;
  arith::with_float_type(view.dtype, [&]<class T>(T) {
    const T* from = elements<const T>(view) + offset;
    if (stride == 1) {
      vectorised([=] {
        for (Index i = 0; i < count; ++i) to[i] = arith::widen(from[i]);
      });
    } else {
      for (Index i = 0; i < count; ++i) to[i] = arith::widen(from[i * stride]);
    }
  });
}

void store_row(const View& view, Index offset, Index stride, Index count, const float* from) {
  if (count == 0) return;
  arith::with_float_type(view.dtype, [&]<class T>(T) {
    T* to = elements<T>(view) + offset;
    if (stride == 1) {
      vectorised([=] {
        for (Index i = 0; i < count; ++i) to[i] = arith::narrow<T>(from[i]);
      });
    } else {
      for (Index i = 0; i < count; ++i) to[i * stride] = arith::narrow<T>(from[i]);
    }
  });
}

void load_block(const View& view, Index offset, const Block& to) {
  for (int i = 0; i < to.rows; ++i) {
    load_row(view, offset + i * view.strides[view.ndim - 2], view.strides[view.ndim - 1], to.cols,
             to[i]);
  }
}

void store_block(const View& view, Index offset, const Block& from) {
  for (int i = 0; i < from.rows; ++i) {
    store_row(view, offset + i * view.strides[view.ndim - 2], view.strides[view.ndim - 1],
              from.cols, from[i]);
  }
}

void copy(const Block& from, const Block& to) {
  for (int i = 0; i < from.rows; ++i) std::copy_n(from[i], from.cols, to[i]);
}

void transpose(const Block& from, const Block& to) {
  for (int j = 0; j < from.cols; ++j) {
    for (int i = 0; i < from.rows; ++i) to[j][i] = from[i][j];
  }
}

void round_in_place(Format format, const Block& block) {
  if (format == Format::float32) return;
  with_format(format, [&]<class T>(std::type_identity<T>) {
    vectorised([block] {
      for (int i = 0; i < block.rows; ++i) {
        for (int j = 0; j < block.cols; ++j) block[i][j] = arith::round_to<T>(block[i][j]);
      }
    });
  });
}

void multiply(const Block& a, const Block& b, const Block& c, ProductFormats formats) {
  if (formats.operands == Format::float32) return multiply_as_given(a, b, c, formats.accumulate);
  const Matrix left(a.rows, a.cols);
  const Matrix right(b.rows, b.cols);
  copy(a, left);
  copy(b, right);
  round_in_place(formats.operands, left);
  round_in_place(formats.operands, right);
  if (formats.product == simulate::Product::fma_chain) {
    return multiply_as_given(left, right, c, formats.accumulate);
  }
  for (int i = 0; i < c.rows; ++i) std::fill_n(c[i], c.cols, 0.0F);
  add_tensor_product(formats.operands, left, right, c);
}

}  // namespace lastbit::cpu
