// RoPE's cos and sin tables from a model's config: with HF eager's FP32 arithmetic, on the CPU or
// the GPU, and from exact angles.
//
// Pair i of a token at position p turns by p f_i, and the tables hold A cos and A sin of that
// angle. The frequencies f and the attention factor A follow from the config.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "lastbit/names.hpp"
#include "lastbit/oracle.hpp"
#include "lastbit/rope.hpp"

namespace lastbit {

/// HF's `rope_type`; `plain` is its "default".
enum class RopeType : std::int32_t { plain, linear, dynamic, yarn, longrope, llama3, proportional };
constexpr auto names_of(RopeType /*any*/) {
  return name_table("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional");
}

/// How M-RoPE shares the pairs out between time, height and width, for sections (n0, n1, n2).
enum class MRope : std::int32_t {
  none,
  blocks,       ///< the first n0 pairs, the next n1 and the last n2
  interleaved,  ///< pair i takes axis a = i % 3 while i < 3 n_a, and otherwise time
};
constexpr auto names_of(MRope /*any*/) { return name_table("none", "blocks", "interleaved"); }

/// Where pair i of n goes in a table's row.
enum class TableForm : std::int32_t {
  half,      ///< entries i and i + n
  adjacent,  ///< entries 2i and 2i + 1
  pair,      ///< entry i alone
};
constexpr auto names_of(TableForm /*any*/) { return name_table("half", "adjacent", "pair"); }

inline constexpr std::int64_t max_rotary_width = 1024;

/// The names are those of HF's configs. A type ignores the fields that it has no use for.
struct RopeConfig {
  RopeType type = RopeType::plain;
  /// The rotated lanes of a head; for `proportional`, all its lanes. There are (width + 1) / 2
  /// pairs.
  std::int64_t width = 0;
  double theta = 10000;
  double factor = 1;
  std::optional<double> attention_factor{};           ///< A, in place of the type's own
  std::int64_t max_position_embeddings = 0;           ///< dynamic
  std::int64_t original_max_position_embeddings = 0;  ///< yarn, longrope and llama3
  /// The greatest position plus one, which dynamic and longrope need for their frequencies.
  std::optional<std::int64_t> sequence_length{};

  double alpha = 1;  ///< dynamic: Hunyuan's fixed stretch, until the sequence outgrows the model

  double beta_fast = 32;  ///< yarn, like the next four
  double beta_slow = 1;
  double mscale = 0;  ///< it counts only if `mscale_all_dim` is not zero either
  double mscale_all_dim = 0;
  bool truncate = true;

  std::vector<double> short_factor{};  ///< longrope, one for each pair
  std::vector<double> long_factor{};

  double low_freq_factor = 1;  ///< llama3
  double high_freq_factor = 4;

  std::int64_t turning_pairs = 0;  ///< proportional: the later pairs have frequency 0

  MRope mrope = MRope::none;
  std::array<std::int64_t, 3> mrope_section{};
};

struct RopeAngles {
  /// Integers or floats, [T] or [B, T]. Under M-RoPE a leading axis holds time, height and width.
  View positions{};
  /// Optional, one for each pair, on the CPU or beside the positions: it stands for the config's
  /// frequencies. HF makes its own with the host's `pow`, so only they give its tables' bits.
  View inv_freq{};
};

/// Each is [T, entries] or [B, T, entries], as the positions are.
struct RopeTables {
  View cos{};
  View sin{};
};

/// Checks the config, and returns how long a table's rows are.
[[nodiscard]] std::int64_t rope_table_entries(const RopeConfig& config, TableForm form);

/// Writes HF's frequencies to an FP32 array on the CPU, one for each pair, and returns A.
double rope_frequencies(const RopeConfig& config, const View& inv_freq);

void rope_tables(const RopeConfig& config, const RopeAngles& angles, const RopeTables& tables,
                 TableForm form = TableForm::half, const Context& context = {});

/// `RopeInputs` with angles where the tables were.
struct RopeAngleInputs {
  View q{};
  View k{};
  RopeAngles angles{};
  int unsqueeze_dim = 1;
};

/// `rope` of `rope_tables`, with no table stored. The outputs have their inputs' dtypes. As in HF,
/// cos and sin are rounded to those under `step` or `round_tables`, and are otherwise FP32. Each
/// pair takes its own angle, unless the recipe's table is `doubled`.
void rope_positions(const RopeConfig& config, const RopeAngleInputs& inputs,
                    const RopeOutputs& outputs, const RopeRecipe& recipe = {},
                    const Context& context = {});

/// As `rope_backward` is to `rope`.
void rope_positions_backward(const RopeConfig& config, const RopeAngleInputs& grads,
                             const RopeOutputs& outputs, const RopeRecipe& recipe = {},
                             const Context& context = {});

namespace oracle {

using lastbit::RopeAngleInputs;

// Even at 53 bits, frequencies and angles are carried in two doubles, so that a long position
// costs no accuracy.

/// Returns A, rounded to double.
double rope_frequencies(const RopeConfig& config, const View& inv_freq,
                        const Request<View>& request = {}, const Context& context = {});

void rope_tables(const RopeConfig& config, const RopeAngles& angles, const RopeTables& tables,
                 TableForm form = TableForm::half, const Request<RopeTables>& request = {},
                 const Context& context = {});

/// Rotates, and scales by A, with no table rounded on the way. Of the recipe it takes the pairing,
/// the slice, `negate_sin`, and whether the table is `doubled`.
void rope_exact_angles(const RopeConfig& config, const RopeAngleInputs& inputs,
                       const RopeOutputs& outputs, const RopeRecipe& recipe = {},
                       const Request<RopeOutputs>& request = {}, const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
