#include "cpu/rnn.h"

#include <atomic>

#include "core/isa.h"
#include "core/threads.h"

namespace torchfast::cpu {
namespace {

constexpr int64_t kGrain = 1 << 13;

constexpr int64_t kTile = 256;

// The operands of consecutive results, each contiguous, so that the arithmetic vectorises.
class Tile {
 public:
  explicit Tile(const RnnJob& job) : job_(job) {
    for (int k = 0; k < RnnJob::kOperands; ++k)
      std::fill_n(copies_[k], kTile, *job.operands[k].data);
  }

  int64_t count(int64_t begin, int64_t size) {
    const int64_t* o[RnnJob::kOperands];
    for (int k = 0; k < RnnJob::kOperands; ++k) o[k] = gather(k, begin, size);
    const RnnCell cell = job_.cell;
    int64_t *macs = job_.macs + begin, *elementwise = job_.elementwise + begin;
    int64_t faults = 0, large = 0;
    TF_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < size; ++i) {
      const RnnCase one{o[0][i], o[1][i], o[2][i], o[3][i], o[4][i], o[5][i], o[6][i]};
      large |= !one.is_small();
      faults |= one.count<uint64_t>(cell, macs[i], elementwise[i]);
    }
    if (!large) return faults;
    faults = 0;
    for (int64_t i = 0; i < size; ++i) faults |= job_.count(begin + i);
    return faults;
  }

 private:
  const int64_t* gather(int k, int64_t begin, int64_t size) {
    const IntMatrix matrix = job_.operands[k];
    if (matrix.row_stride == 0 && matrix.column_stride == 0) return copies_[k];
    const bool rows_adjoin = job_.rows == 1 || matrix.row_stride == job_.columns;
    if (matrix.column_stride == 1 && rows_adjoin) return matrix.data + begin;
    for (int64_t i = 0, row = begin / job_.columns, column = begin % job_.columns; i < size; ++i) {
      copies_[k][i] = matrix(row, column);
      if (++column == job_.columns) column = 0, ++row;
    }
    return copies_[k];
  }

  const RnnJob& job_;
  int64_t copies_[RnnJob::kOperands][kTile];
};

}  // namespace

void count_rnn(const RnnJob& job, int64_t* faults) {
  std::atomic<int64_t> found{0};
  parallel_for(job.rows * job.columns, kGrain, [&](int64_t begin, int64_t end) {
    found |= vectorised([&] {
      Tile tile(job);
      int64_t local = 0;
      for (int64_t i = begin; i < end; i += kTile) local |= tile.count(i, std::min(kTile, end - i));
      return local;
    });
  });
  *faults |= found;
}

void add_tokens(const int64_t* lengths, int64_t size, TokenTotal* total) {
  const TokenTotal batch = sum_lengths(lengths, 0, size, 1);
  total->faults |= batch.faults | overflow_of_sum(total->tokens, batch.tokens);
  total->tokens = int64_t(uint64_t(total->tokens) + batch.tokens);
}

}  // namespace torchfast::cpu
