// Stands in for csrc/cuda/runtime.h, so that the kernels that ship run on the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/dlpack.h"
#include "cuda/table.h"

#define TF_DEVICE inline
#define TF_UNROLL
#define TF_UNROLL_16
#define TF_NO_UNROLL

namespace torchfast::cuda {

constexpr int32_t kDeviceType = dlpack::kCpu;

inline int64_t launches = 0;
inline int64_t block_limit = INT64_MAX;  // a test of a huge grid runs only its last blocks

// If set, it receives each launch, and runs it when it likes: as a stream or a graph would.
inline std::function<void(std::function<void()>)> defer;

inline void set_device(int) {}
inline int current_device() { return 0; }

template <class Kernel>
void launch(void*, int64_t blocks, Kernel kernel) {
  static_assert(sizeof kernel <= kMaxArgumentBytes);
  if (blocks == 0) return;
  ++launches;
  const auto run = [=] {  // backwards, because a GPU promises no order
    for (int64_t block = blocks - 1; block >= 0 && blocks - block <= block_limit; --block) {
      for (int thread = kThreads - 1; thread >= 0; --thread) kernel(block, thread);
    }
  };
  defer ? defer(run) : run();
}

// Thread 0 does the work of the whole block, in the GPU's order. The others receive no number.
template <class F>
double block_sum(int thread, F&& value_of) {
  if (thread != 0) return NAN;
  double sum = 0;
  for (int first = 0; first < kThreads; first += 32) {
    double lanes[32];
    for (int lane = 0; lane < 32; ++lane) lanes[lane] = value_of(first + lane);
    for (int distance = 16; distance > 0; distance /= 2) {
      for (int lane = 0; lane < distance; ++lane) lanes[lane] += lanes[lane + distance];
    }
    sum += lanes[0];
  }
  return sum;
}

// These go through a Chunk, so that the sanitizers check its alignment.
template <class Chunk>
void load_16_bytes(void* registers, const Chunk* from) {
  const Chunk chunk = *from;
  memcpy(registers, &chunk, 16);
}

template <class Chunk>
void store_16_bytes(Chunk* to, const void* registers) {
  Chunk chunk;
  memcpy(&chunk, registers, 16);
  *to = chunk;
}

inline uint64_t atomic_add(int64_t* target, int64_t value) {
  return __atomic_fetch_add(reinterpret_cast<uint64_t*>(target), value, __ATOMIC_RELAXED);
}
inline void atomic_or(int64_t* target, int64_t value) { *target |= value; }
inline void atomic_min(int64_t* target, int64_t value) { *target = std::min(*target, value); }

}  // namespace torchfast::cuda
