// Everything that depends on the compiler: gcc, clang, nvcc or MSVC.
#pragma once

#include <cstdint>

#if defined(_MSC_VER) && !defined(__clang__)
#define TF_MSVC
#include <intrin.h>
#endif

#if defined(__x86_64__) || defined(_M_X64)
#define TF_X86
#elif defined(__aarch64__) || defined(_M_ARM64)
#define TF_ARM
#endif

#if defined(__CUDACC__)
#define TF_INLINE __host__ __device__ __forceinline__
#elif defined(TF_MSVC)
#define TF_INLINE __forceinline
#else
#define TF_INLINE inline __attribute__((always_inline))
#endif

// TF_INLINE_LAMBDA follows a lambda's parameters; clang's `flatten` does not reach into those.
// TF_KERNEL is a function into which all its calls are inlined. With TF_KERNEL_FOR it is compiled
// for an instruction set, which MSVC can choose only for a whole build.
#ifdef TF_MSVC
#define TF_INLINE_LAMBDA
#define TF_KERNEL __declspec(noinline)
#define TF_MAY_ALIAS
#else
#define TF_INLINE_LAMBDA __attribute__((always_inline))
#define TF_KERNEL __attribute__((flatten, noinline))
#define TF_MAY_ALIAS __attribute__((may_alias))
#ifdef TF_X86
#define TF_KERNEL_FOR(features) __attribute__((flatten, noinline, target(features)))
#endif
#endif

// These come before a loop. TF_KEEP_LOOP keeps gcc from unrolling it before it is vectorised.
// TF_UNROLL_VECTORS has gcc unroll it afterwards, which turns multiples of the index into
// constants.
#if defined(TF_MSVC)
#define TF_INDEPENDENT_ITERATIONS __pragma(loop(ivdep))
#define TF_KEEP_LOOP
#define TF_UNROLL_VECTORS
#elif defined(__clang__)
#define TF_INDEPENDENT_ITERATIONS
#define TF_KEEP_LOOP
#define TF_UNROLL_VECTORS
#else
#define TF_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#define TF_KEEP_LOOP _Pragma("GCC unroll 1")
#define TF_UNROLL_VECTORS _Pragma("GCC unroll 4")
#endif

namespace torchfast {

// The address may lie outside any object.
TF_INLINE void prefetch([[maybe_unused]] uintptr_t address) {
#if defined(TF_MSVC) && defined(TF_X86)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
#elif !defined(TF_MSVC) && !defined(__CUDA_ARCH__)
  __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
}

TF_INLINE bool product_overflows(uint64_t a, uint64_t b) {
#if defined(__CUDA_ARCH__)
  return __umul64hi(a, b) != 0;
#elif defined(TF_MSVC)
  return __umulh(a, b) != 0;
#else
  uint64_t product;
  return __builtin_mul_overflow(a, b, &product);
#endif
}

struct Processor {
  bool is_intel, has_avx2, has_avx512;
};

#ifndef __CUDACC__
inline Processor this_processor() {
#if !defined(TF_X86)
  return {};
#elif defined(TF_MSVC)
  int vendor[4], features[4];
  __cpuid(vendor, 0);
  __cpuidex(features, 7, 0);
  return {vendor[1] == 0x756e6547, (features[1] >> 5 & 1) != 0, false};  // "Genu" begins Intel's
#else
  __builtin_cpu_init();
  return {__builtin_cpu_is("intel") != 0, __builtin_cpu_supports("avx2") != 0,
          __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")};
#endif
}
#endif

}  // namespace torchfast
