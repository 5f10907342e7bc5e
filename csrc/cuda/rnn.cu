#include "cuda/rnn.h"
#include "cuda/runtime.h"

namespace torchfast::cuda {
namespace {

struct Count {
  RnnJob job;
  int64_t* faults;

  TF_DEVICE void operator()(int64_t block, int thread) const {
    const int64_t index = block * kThreads + thread;
    if (index >= job.rows * job.columns) return;
    if (const int64_t found = job.count(index)) atomic_or(faults, found);
  }
};

struct AddTokens {
  const int64_t* lengths;
  int64_t size, threads;
  TokenTotal* total;

  // The thread that overflows the total detects it from the old value that `atomic_add` returns.
  TF_DEVICE void operator()(int64_t block, int thread) const {
    TokenTotal part = sum_lengths(lengths, block * kThreads + thread, size, threads);
    if (part.tokens != 0) {
      part.faults |= overflow_of_sum(atomic_add(&total->tokens, part.tokens), part.tokens);
    }
    if (part.faults != 0) atomic_or(&total->faults, part.faults);
  }
};

constexpr int64_t kMostMeterBlocks = 64;  // bounds the atomics on one word

}  // namespace

void count_rnn(void* stream, const RnnJob& job, int64_t* faults) {
  launch(stream, divide_up(job.rows * job.columns, kThreads), Count{job, faults});
}

void add_tokens(void* stream, const int64_t* lengths, int64_t size, TokenTotal* total) {
  const int64_t blocks = lesser(divide_up(size, kThreads * kUnitsPerThread), kMostMeterBlocks);
  launch(stream, blocks, AddTokens{lengths, size, blocks * kThreads, total});
}

}  // namespace torchfast::cuda
