// The gated delta rule with HF eager's bits, on the CPU or the GPU. For each token and head:
//
//   S = exp(g) S;   S = S + k (beta (v - S^T k))^T;   out = S^T (scale q)
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "lastbit/context.hpp"
#include "lastbit/names.hpp"
#include "lastbit/profile.hpp"
#include "lastbit/request.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

enum class Rule : std::int32_t { chunked, recurrent };
constexpr auto names_of(Rule /*any*/) { return name_table("chunked", "recurrent"); }

inline constexpr std::int64_t max_head_size = 256;

/// The order of a state's last two axes.
enum class StateLayout : std::int32_t { kv, vk };
constexpr auto names_of(StateLayout /*any*/) { return name_table("kv", "vk"); }

/// How a server keeps its pool of states. Anything but the default needs `state_indices`.
struct PoolFormat {
  StateLayout layout = StateLayout::kv;  ///< it changes no bit
  /// The arithmetic is FP32 whatever this is. A state is rounded to it when it is stored.
  DType dtype = DType::float32;
  std::int64_t padding_slot = -1;  ///< marks padding, as every negative index does

  friend bool operator==(const PoolFormat&, const PoolFormat&) = default;
};

/// N, the number of sequences, is B, or one less than the length of `cu_seqlens`.
struct GdnInputs {
  View q{};  ///< [B, T, Hk, K]
  View k{};  ///< [B, T, Hk, K]; value head h uses key head h / (Hv / Hk)
  View v{};  ///< [B, T, Hv, V]
  /// The log of the decay: [B, T, Hv], or [B, T, Hv, K] for a gate on each row of the state (KDA).
  /// That has the bits of HF's kimi_linear, and its chunked rule runs only on the CPU.
  View g{};
  View beta{};           ///< [B, T, Hv]
  View initial_state{};  ///< optional, [N, Hv, K, V]; zeros without it
  /// Optional integers rising from 0 to T, with B = 1. Each sequence gets the bits that it would
  /// get alone. Bad offsets are a ValueError on the CPU; on the GPU they make `out` NaN.
  View cu_seqlens{};
  /// Optional, N distinct integers: each sequence's slot in a pool [slots, Hv, K, V], which must be
  /// both the initial and the final state. A negative index is padding: no slot is touched and its
  /// output is zero. One past the pool is a ValueError on the CPU; on the GPU its output is NaN.
  ///
  /// For speculative decoding it is [N, T], with T at least the longest sequence's length. The
  /// recurrent rule then stores the state after token t in slot [n, t], unless that is padding.
  /// Each token starts from the state as it was stored, and so gets the bits of a call of its own.
  View state_indices{};
  /// Optional with state_indices of [N, T]: N integers from 1 to T. Sequence n starts from slot
  /// [n, accepted - 1], where the call before left its last accepted token. All 1 without it.
  View accepted_tokens{};
  PoolFormat pool{};
};

struct GdnOutputs {
  View out{};          ///< [B, T, Hv, V] in q's dtype
  View final_state{};  ///< optional, [N, Hv, K, V] in FP32, or `initial_state` itself
};

struct GdnOptions {
  bool l2norm = false;            ///< q and k become x / sqrt(sum(x^2) + 1e-6)
  std::optional<double> scale{};  ///< K^-0.5 unless given
  /// 16, 32 and 64 are followed; any other size is computed in chunks of 64.
  std::int64_t chunk_size = 64;
  Profile profile = Profile::hf_5_17_hopper;
};

struct GdnSizes {
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;
};

/// Checks that the inputs' shapes fit together, and returns the sizes that the outputs need.
[[nodiscard]] GdnSizes gdn_sizes(const GdnInputs& inputs);

/// What the rule would return for these inputs, without running it.
[[nodiscard]] Parity gdn_parity(Rule rule, const GdnInputs& inputs, const GdnOptions& options = {});

Parity chunk_gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                              const GdnOptions& options = {}, const Context& context = {});

Parity recurrent_gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                                  const GdnOptions& options = {}, const Context& context = {});

/// Picks as HF's layer does, for each sequence: the recurrent rule for one token with an initial
/// state, and otherwise the chunked rule. Speculative decoding takes the recurrent rule.
Parity gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                        const GdnOptions& options = {}, const Context& context = {});

/// What `gated_delta_rule` would return for these inputs, without running it.
[[nodiscard]] Parity gated_delta_rule_parity(const GdnInputs& inputs,
                                             const GdnOptions& options = {});

namespace oracle {

/// Token by token. Of the options it takes `l2norm` and `scale`; it takes no state pool.
void gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                      const GdnOptions& options = {}, const Request<GdnOutputs>& request = {},
                      const Context& context = {});

/// Each is optional, and shaped like its input.
struct GdnGradients {
  View q{};
  View k{};
  View v{};
  View g{};
  View beta{};
  View initial_state{};
};

/// `upstream` holds the gradients of the output and, optionally, of the final state.
void gated_delta_rule_backward(const GdnInputs& inputs, const GdnOutputs& upstream,
                               const GdnGradients& gradients, const GdnOptions& options = {},
                               const Request<GdnGradients>& request = {},
                               const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
