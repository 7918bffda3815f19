// Holds lastbit's elementary functions, on the CPU and on the GPU, to CUDA's own over all
// 2^32 inputs. With a file name it also records CUDA's checksums there, for machines without a GPU.
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <vector>

#include "kernels/arith/formats.hpp"
#include "kernels/cuda/common/runtime.cuh"
#include "support/isa.hpp"
#include "support/parallel.hpp"
#include "tests/cpp/checksums.hpp"

namespace lastbit::test {
namespace {

using Word = unsigned long long;  // what atomicAdd takes
constexpr int range_bits = 16;

constexpr int function_count = function_names.size();

/// The first `function_count` functions are CUDA's own, and the next lastbit's device forms of
/// them.
__global__ void checksum_kernel(int function, int bits, std::uint32_t step, Word* sums) {
  Word sum = 0;
  for (Word i = Word{threadIdx.x} * step; i < Word{1} << bits; i += Word{blockDim.x} * step) {
    const auto input = static_cast<std::uint32_t>((Word{blockIdx.x} << bits) + i);
    const float x = arith::from_bits(input);
    float y = 0;
    switch (function) {
      case 0: y = expf(x); break;
      case 1: y = rsqrtf(x); break;
      case 2: y = sinf(x); break;
      case 3: y = cosf(x); break;
      case 4: y = logf(x); break;
      case 5: y = log1pf(x); break;
      default: y = model(function % function_count, x);
    }
    sum += checksum_term(input, y);
  }
  atomicAdd(&sums[blockIdx.x], sum);
}

std::vector<Word> gpu_checksums(int function, int bits, std::uint32_t step) {
  std::vector<Word> sums(std::size_t{1} << (32 - bits));
  const std::size_t bytes = sums.size() * sizeof(Word);
  Word* on_gpu = nullptr;
  cuda::check(cudaMalloc(&on_gpu, bytes), "allocating");
  cuda::check(cudaMemset(on_gpu, 0, bytes), "clearing");
  checksum_kernel<<<sums.size(), 256>>>(function, bits, step, on_gpu);
  cuda::check(cudaGetLastError(), "launching");
  cuda::check(cudaMemcpy(sums.data(), on_gpu, bytes, cudaMemcpyDeviceToHost), "sweeping");
  cuda::check(cudaFree(on_gpu), "freeing");
  return sums;
}

/// Prints the runs of ranges whose checksums differ, and returns how many ranges do.
int report(int function, const char* where, const std::vector<Word>& got,
           const std::vector<Word>& wanted) {
  int wrong = 0;
  for (std::uint32_t range = 0; range < wanted.size(); ++range) {
    if (got[range] == wanted[range]) continue;
    ++wrong;
    if (range == 0 || got[range - 1] == wanted[range - 1]) {
      std::printf("  differs from input 0x%08" PRIx32 " (%g) on\n", range << range_bits,
                  arith::from_bits(range << range_bits));
    }
  }
  std::printf("%s on the %s: %d of %zu ranges of 2^16 inputs differ from CUDA's\n",
              function_names[function], where, wrong, wanted.size());
  return wrong;
}

int sweep(int function) {
  const std::vector<Word> wanted = gpu_checksums(function, range_bits, 1);
  std::vector<Word> on_cpu(wanted.size());
  parallel_for(std::ssize(on_cpu), 1e6, {}, [&](Index begin, Index end, Ticker&) {
    vectorised([&] {
      for (Index range = begin; range < end; ++range)
        on_cpu[range] = model_checksum(function, range, range_bits, 1);
    });
  });
  return report(function, "CPU", on_cpu, wanted) +
         report(function, "GPU", gpu_checksums(function + function_count, range_bits, 1), wanted);
}

void record(const char* path) {
  cudaDeviceProp device{};
  cuda::check(cudaGetDeviceProperties(&device, 0), "naming the device");
  std::ofstream file(path);
  file << "# CUDA " << CUDART_VERSION << " on " << device.name << ", from tests/cuda/sweep.cu\n"
       << std::hex;
  for (int function = 0; function < std::ssize(function_names); ++function) {
    file << function_names[function];
    for (const Word sum : gpu_checksums(function, recorded_range_bits, recorded_step))
      file << ' ' << sum;
    file << '\n';
  }
}

}  // namespace
}  // namespace lastbit::test

int main(int argc, char** argv) try {
  if (argc > 1) lastbit::test::record(argv[1]);
  int wrong = 0;
  for (int function = 0; function < std::ssize(lastbit::test::function_names); ++function) {
    wrong += lastbit::test::sweep(function);
  }
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
