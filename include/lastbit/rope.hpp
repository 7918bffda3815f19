// Rotary position embedding with HF eager's bits, on the CPU or the GPU.
//
// Each rotated lane is y = x c + z s, where z is the lane's partner: negated for the first member
// of a pair, as it is for the second.
#pragma once

#include <cstdint>

#include "lastbit/context.hpp"
#include "lastbit/names.hpp"
#include "lastbit/request.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

/// Which lanes form pair i of a rotated width R.
enum class Pairing : std::int32_t {
  half,              ///< i and i + R/2
  adjacent,          ///< 2i and 2i + 1
  adjacent_to_half,  ///< read from 2i and 2i + 1, written to i and i + R/2 (DeepSeek)
};
constexpr auto names_of(Pairing /*any*/) {
  return name_table("half", "adjacent", "adjacent_to_half");
}

/// R rounds to the result's dtype and fl to FP32, both to nearest even.
enum class Rounding : std::int32_t {
  step,         ///< R(R(x c) + R(z s))
  wide,         ///< R(fl(fl(x c) + fl(z s)))
  addcmul,      ///< R(fl(R(x c) + z s))
  addcmul_cos,  ///< R(fl(x c + R(z s)))
  fma,          ///< R(fl(fl(x c) + z s))
  fma_cos,      ///< R(fl(x c + fl(z s)))
  complex,      ///< torch's complex64 product on CUDA
  once,         ///< R(x c + z s)
};
constexpr auto names_of(Rounding /*any*/) {
  return name_table("step", "wide", "addcmul", "addcmul_cos", "fma", "fma_cos", "complex", "once");
}

/// Which table entry a written lane takes.
enum class TableLayout : std::int32_t {
  lane,     ///< R entries, one for each lane
  pair,     ///< R/2 entries, one for each pair
  doubled,  ///< R/2 entries; lane j takes entry j / 2 whatever the pairing (ERNIE-Image)
};
constexpr auto names_of(TableLayout /*any*/) { return name_table("lane", "pair", "doubled"); }

enum class Slice : std::int32_t { front, back };
constexpr auto names_of(Slice /*any*/) { return name_table("front", "back"); }

/// Autograd adds zero-filled tensors for slices, which turns a gradient of -0 into +0.
enum class GradZeros : std::int32_t {
  positive,      ///< no -0 is left
  before_cast,   ///< +0 is added in FP32, so the last cast can still underflow to -0
  keep_rotated,  ///< only the lanes that pass through lose their -0
  keep,          ///< nothing is added
};
constexpr auto names_of(GradZeros /*any*/) {
  return name_table("positive", "before_cast", "keep_rotated", "keep");
}

/// The defaults are HF's `apply_rotary_pos_emb` of Llama and Qwen3.5.
struct RopeRecipe {
  Pairing pairing = Pairing::half;
  Rounding rounding = Rounding::step;
  TableLayout table = TableLayout::lane;
  Slice slice = Slice::front;
  bool round_tables = false;  ///< round the tables to the dtype of q or k before use
  bool negate_sin = false;    ///< turn the other way
  Rounding backward = Rounding::step;
  GradZeros grad_zeros = GradZeros::positive;
};

/// As in HF, the tables get a head axis at `unsqueeze_dim` and then broadcast against q and k.
struct RopeInputs {
  View q{};  ///< 2 to 4 axes, the last being the head dimension
  View k{};  ///< optional; may have another number of heads
  View cos{};
  View sin{};
  /// Optional integers: the tables are then [rows, entries] and stand for `table[positions]`. An
  /// index out of range is never read: on the CPU it is a ValueError, on the GPU its rows are NaN.
  View positions{};
  int unsqueeze_dim = 1;
};

/// Each has its input's shape, and either is that very input (in place) or overlaps no input.
struct RopeOutputs {
  View q{};
  View k{};
};

/// The dtype of a rotated `x`: HF's promotion under `step`, and otherwise `x` itself.
[[nodiscard]] DType rope_result_dtype(DType x, DType table, const RopeRecipe& recipe = {});

void rope(const RopeInputs& inputs, const RopeOutputs& outputs, const RopeRecipe& recipe = {},
          const Context& context = {});

/// `grads.q` and `grads.k` hold the gradients of the results. `outputs` receives those of the
/// original q and k, and has their dtypes.
void rope_backward(const RopeInputs& grads, const RopeOutputs& outputs,
                   const RopeRecipe& recipe = {}, const Context& context = {});

namespace oracle {

/// The recipe's roundings play no part, except `round_tables`: it defines which tables are meant.
void rope(const RopeInputs& inputs, const RopeOutputs& outputs, const RopeRecipe& recipe = {},
          const Request<RopeOutputs>& request = {}, const Context& context = {});

void rope_backward(const RopeInputs& grads, const RopeOutputs& outputs,
                   const RopeRecipe& recipe = {}, const Request<RopeOutputs>& request = {},
                   const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
