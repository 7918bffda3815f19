// The Hopper instructions that these kernels use: tensor-core products and bulk copies.
//
// A *tile* is 64 x 64 16-bit values in shared memory. A *fragment* is one thread's share of a
// matrix in registers. In every 8 x 8 block of that matrix, lane l holds row l / 4, and columns
// 2 (l % 4) and the next. A *warpgroup* is four warps, each with 16 rows of a 64-row matrix.
#pragma once

#include "kernels/cuda/common/barrier.cuh"
#include "kernels/cuda/common/warp.cuh"

namespace lastbit::cuda::fla {

inline constexpr int warpgroup_size = 4 * warp_size;
inline constexpr int tile_size = 64;

/// Rows are 128 bytes, in *pieces* of 16. Piece p of row r lies at place p ^ (r % 8), so that a
/// column of pieces meets no bank conflict. This is `wgmma`'s 128-byte swizzle.
struct alignas(1024) SharedTile {
  std::array<std::array<uint4, 8>, tile_size> pieces;

  __device__ uint4& piece(int row, int p) { return pieces[row][p ^ (row & 7)]; }
};
static_assert(sizeof(SharedTile) == tile_size * tile_size * 2);

/// A fragment of 16 x 16 values in FP32. Element e lies in 8 x 8 block e / 2, and the blocks are
/// upper left, lower left, upper right, lower right.
using Square = Floats<8>;
/// The same in a 16-bit format, one word for each 8 x 8 block.
using PackedSquare = std::array<std::uint32_t, 4>;
/// A warp's 16 rows of a 64 x 64 matrix.
using Accumulator = std::array<Square, 4>;
using Operand = std::array<PackedSquare, 4>;

__device__ __forceinline__ int warp_in_group() { return warp_index() % 4; }

/// Where element e of this thread's Square lies.
__device__ __forceinline__ int row_of(int e) { return lane_index() / 4 + (e & 2) * 4; }
__device__ __forceinline__ int col_of(int e) {
  return lane_index() % 4 * 2 + (e & 1) + (e & 4) * 2;
}

template <class T>
__device__ __forceinline__ PackedSquare pack(const Square& x) {
  return {arith::narrow_pair<T>(x[0], x[1]), arith::narrow_pair<T>(x[2], x[3]),
          arith::narrow_pair<T>(x[4], x[5]), arith::narrow_pair<T>(x[6], x[7])};
}

template <class T>
__device__ __forceinline__ Operand pack(const Accumulator& x) {
  return {pack<T>(x[0]), pack<T>(x[1]), pack<T>(x[2]), pack<T>(x[3])};
}

template <class T>
__device__ __forceinline__ Square unpack(const PackedSquare& x) {
  return Packed<T, 8>{{x[0], x[1], x[2], x[3]}}.floats();
}

/// The address that this lane gives to move a Square between a tile and the warp's registers. It is
/// square number `square` of the warp's 16 rows of the tile, or of the tile's transpose.
template <bool transposed>
__device__ __forceinline__ unsigned square_address(SharedTile& tile, int square) {
  const int lower = lane_index() / 8 % 2;
  const int right = lane_index() / 16;
  const int own = warp_in_group();
  return shared_address(
      transposed ? &tile.piece(16 * square + 8 * right + lane_index() % 8, 2 * own + lower)
                 : &tile.piece(16 * own + 8 * lower + lane_index() % 8, 2 * square + right));
}

template <bool transposed = false>
__device__ __forceinline__ Operand load_operand(SharedTile& tile) {
  Operand x;
#pragma unroll
  for (int s = 0; s < 4; ++s) {
    const unsigned address = square_address<transposed>(tile, s);
#define LASTBIT_LOAD(form)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(x[s][0]), "=r"(x[s][1]), "=r"(x[s][2]), "=r"(x[s][3])            \
               : "r"(address)                                                          \
               : "memory")
    if constexpr (transposed) {
      LASTBIT_LOAD(".trans");
    } else {
      LASTBIT_LOAD("");
    }
#undef LASTBIT_LOAD
  }
  return x;
}

template <bool transposed = false>
__device__ __forceinline__ void store_operand(SharedTile& tile, const Operand& x) {
#pragma unroll
  for (int s = 0; s < 4; ++s) {
    const unsigned address = square_address<transposed>(tile, s);
#define LASTBIT_STORE(form)                                           \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                   \
               ".shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(x[s][0]),     \
               "r"(x[s][1]), "r"(x[s][2]), "r"(x[s][3]), "r"(address) \
               : "memory")
    if constexpr (transposed) {
      LASTBIT_STORE(".trans");
    } else {
      LASTBIT_STORE("");
    }
#undef LASTBIT_STORE
  }
}

/// The transpose of an 8 x 8 block of 16-bit values.
__device__ __forceinline__ std::uint32_t transposed(std::uint32_t block) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

/// Keeps the compiler from moving reads or writes of these registers across this point.
__device__ __forceinline__ void pin(Accumulator& x) {
#pragma unroll
  for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(x[i / 8][i % 8])::"memory");
}

__device__ __forceinline__ void pin(Operand& x) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(x[i / 4][i % 4])::"memory");
}

template <class Fragment, std::size_t count>
  requires(sizeof(Fragment) >= sizeof(Operand))
__device__ __forceinline__ void pin(std::array<Fragment, count>& fragments) {
#pragma unroll
  for (Fragment& x : fragments) pin(x);
}

/// A warpgroup's products run in the background, in *batches*. This must come
/// between the last write of these registers and the first product that takes them.
template <class... Fragments>
__device__ __forceinline__ void begin_batch(Fragments&... fragments) {
  (pin(fragments), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void end_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// `results` may be used after this.
template <class... Fragments>
__device__ __forceinline__ void wait_for_batches(Fragments&... results) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(results), ...);
}

enum class Right : std::uint8_t { as_stored, transposed };

/// Starts c = a b or c = a b^T for the warpgroup, plus the old c if `accumulate`.
template <class T, Right right>
__device__ __forceinline__ void start_product(Accumulator& c, const Operand& a, const SharedTile& b,
                                              bool accumulate) {
  // A descriptor counts in 16 bytes. Its upper word says: groups of 8 rows are 1024 bytes apart,
  // and the swizzle is that of 128 bytes.
  constexpr std::uint64_t layout = 1ULL << 62 | 64ULL << 32 | 64ULL << 16;
  constexpr unsigned step = right == Right::transposed ? 2 : 128;  // 16 columns, or 16 rows
#pragma unroll
  for (int s = 0; s < 4; ++s) {
    const std::uint64_t descriptor = layout | ((shared_address(&b) & 0x3FFFF) / 16 + s * step);
#define LASTBIT_SQUARE(x)                                                             \
  "+f"((x)[0]), "+f"((x)[1]), "+f"((x)[2]), "+f"((x)[3]), "+f"((x)[4]), "+f"((x)[5]), \
      "+f"((x)[6]), "+f"((x)[7])
#define LASTBIT_WGMMA(types)                                                                   \
  asm volatile(                                                                                \
      "{.reg .pred add; setp.ne.b32 add, %37, 0;\n"                                            \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32" types                                       \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,"   \
      "%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1, %38;}"         \
      : LASTBIT_SQUARE(c[0]), LASTBIT_SQUARE(c[1]), LASTBIT_SQUARE(c[2]), LASTBIT_SQUARE(c[3]) \
      : "r"(a[s][0]), "r"(a[s][1]), "r"(a[s][2]), "r"(a[s][3]), "l"(descriptor),               \
        "r"(accumulate || s > 0 ? 1 : 0), "n"(right == Right::as_stored ? 1 : 0))
    if constexpr (std::is_same_v<T, arith::BFloat16>) {
      LASTBIT_WGMMA(".bf16.bf16");
    } else {
      LASTBIT_WGMMA(".f16.f16");
    }
#undef LASTBIT_WGMMA
#undef LASTBIT_SQUARE
  }
}

/// After this and a barrier, products and bulk copies see what this thread wrote to shared memory.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void sync_warpgroup() {
  NamedBarrier<warpgroup_size>{1 + warp_index() / 4}.sync();
}

/// Starts a bulk copy from shared to global memory.
__device__ __forceinline__ void start_store(void* global, const void* shared, unsigned bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

/// Waits until this thread's bulk copies have read their shared memory.
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace lastbit::cuda::fla
