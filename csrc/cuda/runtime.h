// Everything that only a GPU can run. The rest of this folder is plain C++ that the tests also
// compile for the host, with tests/native/emulated/cuda/runtime.h in place of this file.
//
// A kernel is a struct whose `operator()(block, thread)` does one thread's work. Threads share
// nothing but these atomics and `block_sum`, so a loop over the grid is a faithful emulation.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/dlpack.h"
#include "cuda/table.h"

#define TF_DEVICE __device__ __forceinline__
#define TF_UNROLL _Pragma("unroll")
#define TF_UNROLL_16 _Pragma("unroll 16")
#define TF_NO_UNROLL _Pragma("unroll 1")

namespace torchfast::cuda {

constexpr int32_t kDeviceType = dlpack::kCuda;

inline std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::string message = std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error);
  int driver = 0;
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion)
    cudaDriverGetVersion(&driver);
  if (driver > 0)
    message += ". torchfast was compiled with CUDA " + version_text(CUDART_VERSION) +
               ", and the NVIDIA driver supports only " + version_text(driver) +
               ". Update the driver, or reinstall torchfast with the nvcc of CUDA " +
               version_text(driver) + " on PATH";
  throw std::runtime_error(message);
}

// Binds the device's primary context, which is the one that torch uses, to this thread.
inline void set_device(int index) { check(cudaSetDevice(index)); }

inline int current_device() {
  int index;
  check(cudaGetDevice(&index));
  return index;
}

#ifdef __CUDACC__
template <class Kernel>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Kernel>)
    run(const __grid_constant__ Kernel kernel) {
  kernel(blockIdx.x, threadIdx.x);
}

template <class Kernel>
void launch(void* stream, int64_t blocks, Kernel kernel) {
  static_assert(sizeof kernel <= kMaxArgumentBytes);
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the work does not fit one grid");
  void* arguments[] = {&kernel};
  check(cudaLaunchKernel(run<Kernel>, dim3(unsigned(blocks)), dim3(kThreads), arguments, 0,
                         static_cast<cudaStream_t>(stream)));
}

// The sum of `value_of(thread)` over the block, added in a fixed order. Only thread 0 receives it.
// All threads must call this, once for each lambda, and `value_of` must write nothing.
template <class F>
TF_DEVICE double block_sum(int thread, F&& value_of) {
  __shared__ double warp_sums[kThreads / 32];
  double sum = value_of(thread);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
  if (thread % 32 == 0) warp_sums[thread / 32] = sum;
  __syncthreads();
  for (int warp = 1; thread == 0 && warp < kThreads / 32; ++warp) sum += warp_sums[warp];
  return sum;
}

// Each of these is one instruction, which tests/native/test_kernels.py checks in the machine code.
template <class Chunk>
TF_DEVICE void load_16_bytes(void* registers, const Chunk* from) {
  const Chunk chunk = *from;
  memcpy(registers, &chunk, 16);
}

// The compiler splits a plain assignment into four stores where it can merge them with others.
template <class Chunk>
TF_DEVICE void store_16_bytes(Chunk* to, const void* registers) {
  uint32_t words[4];
  memcpy(words, registers, 16);
  __stwb(reinterpret_cast<uint4*>(to), make_uint4(words[0], words[1], words[2], words[3]));
}

TF_DEVICE uint64_t atomic_add(int64_t* target, int64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(target), (unsigned long long)value);
}
TF_DEVICE void atomic_or(int64_t* target, int64_t value) {
  atomicOr(reinterpret_cast<unsigned long long*>(target), (unsigned long long)value);
}
TF_DEVICE void atomic_min(int64_t* target, int64_t value) {
  atomicMin(reinterpret_cast<long long*>(target), (long long)value);
}
#endif

}  // namespace torchfast::cuda
