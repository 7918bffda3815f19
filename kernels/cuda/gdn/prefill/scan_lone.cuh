// The scan of a lone head, whose products cuBLAS splits (kernels/arith/products.hpp). A call has
// one only beside 65,535 other heads, so this is written to be plain and not to be fast: a thread
// takes one entry at a time, and reads its operands straight from the record.
#pragma once

#include "kernels/cuda/gdn/prefill/scan_block.cuh"

namespace lastbit::cuda {

/// One of a block's state threads. The block's helpers have nothing to do.
template <class Own>
class LoneThread {
 public:
  __device__ LoneThread(const ChunkedParams& params, int first_col)
      : params_(params), first_col_(first_col) {}

  __device__ void run(const float* record, int chunks, Index out_offset, Index tokens_left) {
    for (; chunks > 0; --chunks) {
      find_delta(record);
      write_outputs(record, out_offset, static_cast<int>(std::min<Index>(chunk_rows, tokens_left)));
      update_state(record);
      record += params_.chunk_floats;
      tokens_left -= chunk_rows;
      out_offset += chunk_rows * params_.problem.out.out.strides[1];
    }
  }

 private:
  /// Shares the entries of a matrix out among the threads, and waits until all are done.
  template <class Visit>
  __device__ void for_each_entry(int rows, const Visit& visit) const {
    for (int i = static_cast<int>(threadIdx.x); i < rows * Own::cols; i += Own::state_threads) {
      visit(i / Own::cols, i % Own::cols);
    }
    Barriers<Own>::state_written().sync();
  }

  template <class Left>
  __device__ float times_state(arith::Split split, const Left& left, int col) const {
    return arith::split_dot(split, layout_.key_cols, left,
                            [&](int k) { return shared_.state()[k][col]; });
  }

  template <class Left>
  __device__ float times_delta(arith::Split split, const Left& left, int col) const {
    return arith::split_dot(split, chunk_rows, left, [&](int j) { return shared_.delta[j][col]; });
  }

  __device__ void find_delta(const float* record) {
    for_each_entry(chunk_rows, [&](int token, int col) {
      const int fragment = token / fragment_rows;
      const float* row = record + token % fragment_rows;
      const auto w = [&](int k) {
        return row[Record::wq_tile(k) + OperandTile::upper(fragment, k % OperandTile::terms)];
      };
      const float u = row[layout_.u() + OperandTile::upper(fragment, first_col_ + col)];
      shared_.delta[token][col] = arith::sub_rn(u, times_state(splits_.w_state, w, col));
    });
  }

  __device__ void write_outputs(const float* record, Index offset, int tokens) const {
    const View& out = params_.problem.out.out;
    for_each_entry(tokens, [&](int token, int col) {
      const int fragment = token % fragments;
      const int i = token / fragments;
      const auto q = [&](int k) {
        return record[Record::wq_tile(k) + OperandTile::lower(fragment, k % OperandTile::terms) +
                      i];
      };
      const auto score = [&](int j) {
        return j <= token ? record[layout_.scores() + ScoreTile::offset(fragment, i, j)] : 0.0F;
      };
      const float value = arith::add_rn(times_state(splits_.q_state, q, col),
                                        times_delta(splits_.scores_delta, score, col));
      if (first_col_ + col >= out.shape[3]) return;
      arith::store(out, offset + token * out.strides[1] + (first_col_ + col) * out.strides[3],
                   value);
    });
  }

  __device__ void update_state(const float* record) {
    for_each_entry(layout_.key_cols, [&](int row, int col) {
      const auto key = [&](int token) {
        return record[layout_.key_tile(row) + KeyTile::offset(row % OperandTile::rows, token) +
                      row % fragment_rows];
      };
      float& entry = shared_.state()[row][col];
      entry = arith::add_rn(arith::mul_rn(entry, record[Record::decay]),
                            times_delta(splits_.update, key, col));
    });
  }

  const ChunkedParams& params_;
  const Record& layout_ = params_.record;
  const arith::ChunkSplits& splits_ = params_.plan.products.lone;
  ScanShared<Own>& shared_ = shared_as<ScanShared<Own>>();
  int first_col_;
};

}  // namespace lastbit::cuda
