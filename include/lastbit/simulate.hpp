// What-if studies: the CPU twins with other precisions and methods, and their intermediate stages.
#pragma once

#include <cstdint>

#include "lastbit/gdn.hpp"
#include "lastbit/names.hpp"

namespace lastbit::simulate {

/// TF32 has FP32's exponent range and FP16's 11 significant bits. All round to nearest even.
enum class Format : std::int32_t { float32, tf32, float16, bfloat16 };
constexpr auto names_of(Format /*any*/) {
  return name_table("float32", "tf32", "float16", "bfloat16");
}

enum class Inverse : std::int32_t {
  solve,          ///< the profile's own way to U and W; as an inverse, torch's blocked order
  substitution,   ///< forward substitution by columns
  doubling,       ///< block doubling
  squaring,       ///< (I - L)(I + L^2)(I + L^4)..., which is unstable
  newton_schulz,  ///< X = X + X (I - (I + L) X) from X = I, ceil(log2 n) + 2 times
};
constexpr auto names_of(Inverse /*any*/) {
  return name_table("solve", "substitution", "doubling", "squaring", "newton_schulz");
}

/// How a matrix product adds its terms.
enum class Product : std::int32_t {
  fma_chain,    ///< one FMA for each term, in order
  tensor_core,  ///< as Hopper's does; it needs narrow `operands`, and `accumulate` in FP32
};
constexpr auto names_of(Product /*any*/) { return name_table("fma_chain", "tensor_core"); }

/// The defaults change nothing: they give the profile's bits.
struct Precisions {
  Format state = Format::float32;       ///< the state, after each chunk or token
  Format operands = Format::float32;    ///< both operands of every matrix product
  Format accumulate = Format::float32;  ///< a product's running sum, after each term
  Format inverse = Format::float32;     ///< every matrix that the inverse method reads or stores
  Inverse method = Inverse::solve;
  Product product = Product::fma_chain;  ///< every matrix product
  /// Lets the chunked rule take any result below 2^-126 as zero. Fast decay makes many such, and an
  /// x86 core takes ten times as long over them. The bits are then no longer promised.
  bool flush_subnormals = false;
};

/// Optional FP32 outputs of the chunked rule. C is the chunk size, and n counts the chunks of all
/// sequences in order. A sequence's last chunk is padded with zero tokens.
struct Stages {
  View q{};       ///< [n, Hv, C, K] normalised and scaled
  View k{};       ///< [n, Hv, C, K] normalised
  View gamma{};   ///< [n, Hv, C] the running sum of g in the chunk
  View l{};       ///< [n, Hv, C, C] the strictly lower part of (beta k) k^T, decayed
  View scores{};  ///< [n, Hv, C, C] the lower part of q k^T, decayed
  View u{};       ///< [n, Hv, C, V] (I + l)^-1 beta v
  View w{};       ///< [n, Hv, C, K] (I + l)^-1 beta k exp(gamma)
  View delta{};   ///< [n, Hv, C, V] u - w S
  View state{};   ///< [n, Hv, K, V] the state after the chunk
};

inline constexpr std::int64_t max_chunk_size = 256;

/// The n of `Stages`.
[[nodiscard]] std::int64_t chunk_count(const GdnInputs& inputs, std::int64_t chunk_size);

/// Follows any chunk size up to `max_chunk_size`. The recurrent rule has no matrix products and no
/// stages: of `precisions` it takes the state's alone. `outputs.out` may have any 16- or 32-bit
/// float dtype.
void gated_delta_rule(Rule rule, const GdnInputs& inputs, const GdnOutputs& outputs,
                      const GdnOptions& options, const Precisions& precisions,
                      const Stages& stages = {}, const Context& context = {});

/// Sums run in FP32; `format` holds l and every matrix or row that the method stores.
void tri_inverse(const View& l, const View& out, Inverse method, Format format,
                 const Context& context = {});

}  // namespace lastbit::simulate

namespace lastbit::oracle {

/// The chunked form's stages, in double.
void gated_delta_rule_stages(const GdnInputs& inputs, const simulate::Stages& stages,
                             const GdnOptions& options = {}, const Context& context = {});

}  // namespace lastbit::oracle
