// Which kernels cuBLAS picks for eager's chunked rule, from the sizes and layouts of its products.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/arith/plan.hpp"

namespace lastbit::cublas {

/// The head sizes that were measured.
inline constexpr std::array<Index, 5> measured_sizes{64, 96, 128, 192, 256};

/// Whether a product's left operand, and then its right one, is stored by rows or by columns.
enum class Layout : std::uint8_t { rows_rows, columns_rows, rows_columns, columns_columns };

/// One chain; a chain for each slice of 32 or 64 terms; or slices of 8 dealt to 4 or 5 chains.
enum class SplitKind : std::uint8_t { one, s32, s64, by4, by5 };

/// Indexed by the layout and by two measured sizes.
using SplitTable = std::array<std::array<std::array<SplitKind, 5>, 5>, 4>;

/// Batches of `first` to `last` products, each with a result of [rows, cols].
struct Batches {
  Layout layout;
  Index rows;
  Index cols;
  Index first;
  Index last;
};

[[nodiscard]] bool is_measured(const GdnSizes& sizes);

/// The choices when eager's arithmetic is `plan`, at measured sizes and in chunks of 64.
[[nodiscard]] arith::ProductChoices choices(const GdnInputs& inputs, const GdnSizes& sizes,
                                            const arith::GdnPlan& plan);

/// Whether the choices depend on a layout of k or of the state that `choices` does not follow.
[[nodiscard]] bool depends_on_rare_layout(const GdnInputs& inputs, const GdnSizes& sizes,
                                          const arith::GdnPlan& plan);

}  // namespace lastbit::cublas
