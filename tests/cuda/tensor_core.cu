// Holds the CPU's model of the tensor core to the hardware, on random and hard dot products.
//
//   lastbit_tensor_core [FILE]     With FILE it also records the hardware's checksums there.
#pragma nv_diag_suppress 1675  // the twins' `#pragma GCC unroll`, which the host compiler follows

#include <atomic>
#include <cstdio>
#include <fstream>

#include "kernels/cuda/common/runtime.cuh"
#include "support/parallel.hpp"
#include "tests/cpp/dot_products.hpp"

namespace lastbit::test {
namespace {

constexpr int largest = 1024;
/// Of each format and kind. With three formats that makes 1.13e9 dot products.
constexpr Index batches = 40;

/// c += a b, one instruction for each warp's 16 x 8 of c.
__global__ void product_kernel(Format format, int size, const float* a, const float* b, float* c) {
  const int depth = format == Format::tf32 ? 8 : 16;
  const int row = blockIdx.x / (size / 8) * 16 + threadIdx.x / 4;
  const int first_col = blockIdx.x % (size / 8) * 8;
  const int quad = threadIdx.x % 4;
  // One register: one TF32 value, or two 16-bit ones, of either half of the depth.
  const auto word = [&](const float* x, int half, int stride) {
    if (format == Format::tf32) return arith::bits_of(x[(4 * half + quad) * stride]);
    const float* pair = x + (8 * half + 2 * quad) * stride;
    return format == Format::float16 ? arith::narrow_pair<arith::Float16>(pair[0], pair[stride])
                                     : arith::narrow_pair<arith::BFloat16>(pair[0], pair[stride]);
  };
  const float* upper = a + row * depth;
  const float* lower = upper + 8 * depth;
  const float* column = b + first_col + threadIdx.x / 4;
  float* sums = c + row * size + first_col + 2 * quad;
#define LASTBIT_MMA(form)                                                                   \
  asm("mma.sync.aligned." form ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[8 * size]), "+f"(sums[8 * size + 1])        \
      : "r"(word(upper, 0, 1)), "r"(word(lower, 0, 1)), "r"(word(upper, 1, 1)),             \
        "r"(word(lower, 1, 1)), "r"(word(column, 0, size)), "r"(word(column, 1, size)))
  if (format == Format::tf32) LASTBIT_MMA("m16n8k8.row.col.f32.tf32.tf32");
  if (format == Format::float16) LASTBIT_MMA("m16n8k16.row.col.f32.f16.f16");
  if (format == Format::bfloat16) LASTBIT_MMA("m16n8k16.row.col.f32.bf16.bf16");
}

/// Runs batches on the GPU, for one thread of the CPU.
class Hardware {
 public:
  Hardware() { cuda::check(cudaMalloc(&memory_, 3 * floats * sizeof(float)), "allocating"); }
  ~Hardware() { cudaFree(memory_); }

  [[nodiscard]] std::vector<float> results(const DotProducts& x) const {
    float* to = memory_;
    for (const auto* values : {&x.a, &x.b, &x.c}) {
      cuda::check(cudaMemcpy(to, values->data(), values->size() * sizeof(float), cudaMemcpyDefault),
                  "copying");
      to += floats;
    }
    float* c = memory_ + 2 * floats;
    product_kernel<<<x.size / 16 * x.size / 8, 32>>>(x.format, x.size, memory_, memory_ + floats,
                                                     c);
    std::vector<float> sums(x.c.size());
    cuda::check(cudaMemcpy(sums.data(), c, sums.size() * sizeof(float), cudaMemcpyDefault),
                "multiplying");
    return sums;
  }

 private:
  static constexpr std::size_t floats = largest * largest;
  float* memory_ = nullptr;
};

Index count_differences(Format format, int kind) {
  std::atomic<Index> wrong = 0;
  parallel_for(batches, 1e6, {}, [&](Index begin, Index end, Ticker&) {
    const Hardware hardware;
    for (Index seed = begin; seed < end; ++seed) {
      DotProducts x(format, kind, seed, largest);
      const std::vector<float> wanted = hardware.results(x);
      const std::vector<float> got = x.modelled();
      for (std::size_t i = 0; i < got.size(); ++i) {
        if (canonical_bits(got[i]) == canonical_bits(wanted[i]) || wrong++ > 0) continue;
        std::printf("  seed %td, element %zu: got %a, wanted %a\n", seed, i, got[i], wanted[i]);
      }
    }
  });
  return wrong;
}

void record(const char* path) {
  cudaDeviceProp device{};
  cuda::check(cudaGetDeviceProperties(&device, 0), "naming the device");
  std::ofstream file(path);
  file << "# " << device.name << ", from tests/cuda/tensor_core.cu\n" << std::hex;
  const Hardware hardware;
  for (const Format format : tensor_formats) {
    for (int kind = 0; kind < std::ssize(dot_kinds); ++kind) {
      file << (kind > 0 ? " " : "") << checksum(hardware.results({format, kind, 0}));
    }
    file << '\n';
  }
}

}  // namespace
}  // namespace lastbit::test

int main(int argc, char** argv) try {
  using namespace lastbit::test;
  if (argc > 1) record(argv[1]);
  lastbit::Index wrong = 0;
  for (const Format format : tensor_formats) {
    for (int kind = 0; kind < std::ssize(dot_kinds); ++kind) {
      const lastbit::Index count = count_differences(format, kind);
      std::printf("%s, %s: %td of %td dot products differ\n",
                  std::string(names_of(format)[static_cast<int>(format)]).c_str(),
                  dot_kinds[kind].name, count, batches * largest * largest);
      std::fflush(stdout);
      wrong += count;
    }
  }
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
