// Approximate arithmetic for 16-bit moments, for which an error of two float32 ulps is negligible.
// On a GPU an exact root or quotient has a branch and a slow path. The CPU computes exactly.
//
// The tests replace this file with one that has a GPU's errors: see tests/native/emulated.
#pragma once

#include "math/exact.h"

namespace torchfast {

// With kFlushes, a subnormal radicand or divisor may count as 0.
template <bool kFlushes>
struct ApproximateMath : ExactMath {
#ifdef __CUDA_ARCH__
  static TF_INLINE float root(float x) {
    if constexpr (kFlushes) {
      asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    } else {
      asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    }
    return x;
  }

  static TF_INLINE float quotient(float x, float y) {
    if constexpr (kFlushes) asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return kFlushes ? x * y : __fdividef(x, y);
  }

  static TF_INLINE float multiply_add(float x, float y, float addend) { return fmaf(x, y, addend); }
#endif
};

}  // namespace torchfast
