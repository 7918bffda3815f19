#include "src/gdn/cublas.hpp"

#include <algorithm>

#include "src/common/layouts.hpp"
#include "src/gdn/cublas_tables.hpp"

namespace lastbit::cublas {
namespace {

using arith::eager_chunk;
using arith::largest_piece;
using enum Layout;

std::size_t place_of(Index size) {
  return static_cast<std::size_t>(std::ranges::find(measured_sizes, size) - measured_sizes.begin());
}

/// Of a lone [rows, depth] times [depth, cols], where `rows` or `depth` is 64.
arith::Split lone_split(Layout layout, Index rows, Index depth, Index cols) {
  const SplitTable& table = rows == eager_chunk ? splits_of_64_rows : splits_of_depth_64;
  const Index other = rows == eager_chunk ? depth : rows;
  const auto terms = static_cast<int>(depth);
  switch (table[static_cast<std::size_t>(layout)][place_of(other)][place_of(cols)]) {
    case s32: return {.chains = terms / 32, .slice = 32};
    case s64: return {.chains = terms / 64, .slice = 64};
    case by4: return {.chains = 4, .slice = 8};
    case by5: return {.chains = 5, .slice = 8};
    case one: break;
  }
  return {};
}

bool update_keeps_zero(Layout layout, const GdnSizes& sizes, Index count) {
  return std::ranges::any_of(keeping_batches, [&](const Batches& batches) {
    return batches.layout == layout && batches.rows == sizes.key_size &&
           batches.cols == sizes.value_size && batches.first <= count && count <= batches.last;
  });
}

/// From 5.17 on, eager's FP32 keys keep the order of the caller's axes unless it has to pad them.
/// Where that order keeps it from viewing several axes as one batch, it copies k^T, by rows.
struct KeyCopies {
  bool for_scores = false;
  bool for_update = false;
};

KeyCopies copies_of_unpadded_keys(const View& k, const GdnSizes& sizes) {
  if (k.dtype != DType::float32) return {};
  const bool expanded = sizes.key_heads != sizes.value_heads;  // into a new [B, T, H, K]
  const Index row = expanded ? 3 : k.strides[0];
  const Index token = expanded ? 2 : k.strides[1];
  const Index head = expanded ? 1 : k.strides[2];
  const bool rows = sizes.batch > 1;
  const bool heads = sizes.value_heads > 1;
  const bool tokens_between = row > token && token > head;
  const bool heads_apart = rows && heads && (row < head || tokens_between);
  const bool chunks_apart = (rows && row < token) || (heads && head < token);
  return {.for_scores = heads_apart || (sizes.tokens > eager_chunk && chunks_apart),
          .for_update = heads_apart};
}

}  // namespace

bool is_measured(const GdnSizes& sizes) {
  return std::max(place_of(sizes.key_size), place_of(sizes.value_size)) < measured_sizes.size();
}

arith::ProductChoices choices(const GdnInputs& inputs, const GdnSizes& sizes,
                              const arith::GdnPlan& plan) {
  // Releases that build the inverse by rows make all their operands contiguous. Later ones take U
  // and W, and so delta, from a solve, which stores them by columns.
  const bool solved = !plan.inverse_by_rows;
  const KeyCopies copies = solved ? copies_of_unpadded_keys(inputs.k, sizes) : KeyCopies{};
  Layout update = solved ? columns_columns : columns_rows;
  if (copies.for_update && sizes.tokens % eager_chunk == 0) update = rows_columns;

  const Index c = eager_chunk;
  const Index k = sizes.key_size;
  const Index v = sizes.value_size;
  const Index heads = sizes.batch * sizes.value_heads;
  return {
      .heads = heads,
      .lone = {.l = lone_split(rows_columns, c, k, c),
               .scores = lone_split(rows_columns, c, k, c),
               .u = lone_split(rows_rows, c, c, v),
               .w = lone_split(rows_rows, c, c, k),
               .w_state = lone_split(solved ? columns_rows : rows_rows, c, k, v),
               .q_state = lone_split(rows_rows, c, k, v),
               .scores_delta = lone_split(solved ? rows_columns : rows_rows, c, c, v),
               .update = lone_split(update, k, c, v)},
      .lone_unpadded_scores = lone_split(copies.for_scores ? rows_rows : rows_columns, c, k, c),
      .scores_in_loop = !solved,
      .keeps_in_whole_pieces = update_keeps_zero(update, sizes, largest_piece),
      .keeps_in_last_piece = update_keeps_zero(update, sizes, heads % largest_piece),
  };
}

bool depends_on_rare_layout(const GdnInputs& inputs, const GdnSizes& sizes,
                            const arith::GdnPlan& plan) {
  const Index heads = sizes.batch * sizes.value_heads;
  const bool packed = inputs.cu_seqlens.given();
  const bool lone_head = arith::is_lone(heads - 1, heads);
  if (lone_head && (packed || !in_row_major_order(inputs.initial_state))) return true;

  const auto is_rare = [&](const View& x) {
    return x.dtype == DType::float32 && sizes.key_heads == sizes.value_heads &&
           !plan.inverse_by_rows && (is_broadcast(x) || !has_last_axis_innermost(x));
  };
  if (!is_rare(inputs.q) && !is_rare(inputs.k)) return false;
  const Index matrices = heads * ceil_div(sizes.tokens, eager_chunk);
  const bool lone_chunk =
      packed ? matrices > largest_piece : arith::is_lone(matrices - 1, matrices);
  return lone_head || lone_chunk || update_keeps_zero(rows_columns, sizes, heads % largest_piece) ||
         update_keeps_zero(columns_columns, sizes, heads % largest_piece);
}

}  // namespace lastbit::cublas
