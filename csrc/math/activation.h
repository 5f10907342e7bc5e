// Activations and their derivatives. For float they have no branches or library calls, so that
// every instruction set can vectorise them. See Activation in ops/batch_norm.py.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace torchfast {

TF_INLINE double exponential(double x) { return exp(x); }

// Its relative error is 2e-7, besides that of an error in the last bit of `x`. It saturates long
// before its results, or products with them, would be subnormal and slow.
TF_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  // With a comparison of floats, gcc would compute the saturated results too, for every element.
  const uint32_t bits = bit_cast<uint32_t>(x * 1.44269504f);
  const int32_t magnitude = lesser(int32_t(bits & kFloatMagnitude), 0x42b00000);  // 88
  const float twos = bit_cast<float>((bits & ~kFloatMagnitude) | magnitude);
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves a whole number in the last bits
  const float shifted = twos + kRounder, f = twos - (shifted - kRounder), square = f * f;
  const float high =
      0.240222421f + f * 0.0555073375f + square * (0.00967151297f + f * 0.00132647274f);
  const float fraction = 1 + f * 0.693146978f + square * high;
  return bit_cast<float>(bit_cast<uint32_t>(fraction) + (bit_cast<uint32_t>(shifted) << 23));
#endif
}

template <class W>
TF_INLINE W quotient(W a, W b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<W, float>) return __fdividef(a, b);
#endif
  return a / b;
}

// `e` is exp(-x^2 / 2).
TF_INLINE double normal_cdf(double x, double) { return erfc(-x * 0.70710678118654752) / 2; }

// Abramowitz and Stegun, formula 7.1.26, whose error here is below 1e-7.
TF_INLINE float normal_cdf(float x, float e) {
  const float t = quotient(1.0f, 1 + 0.23164189f * fabsf(x));
  const float high = 0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f);
  const float tail = t * e * (0.127414796f + t * (-0.142248368f + t * high));
  return x < 0 ? tail : 1 - tail;
}

// An activation's `power` is its exponential term, which `value` and `derivative` take as their
// second argument. The CPU computes it in a separate loop, since a long chain of dependent
// operations runs slowly.

// ReLU, ReLU6, LeakyReLU, and with a slope of 1 no activation at all.
template <class W>
struct Piecewise {
  static constexpr bool kHasPower = false;
  W negative_slope, limit;

  TF_INLINE W power(W) const { return 0; }
  TF_INLINE W value(W x, W) const { return x > 0 ? lesser(x, limit) : x * negative_slope + 0; }
  TF_INLINE W derivative(W x, W) const {
    return x > 0 ? (x < limit ? W(1) : W(0)) : negative_slope;
  }
};

template <class W>
struct Hardswish {
  static constexpr bool kHasPower = false;

  TF_INLINE W power(W) const { return 0; }
  TF_INLINE W value(W x, W) const { return x * lesser(greater(x + 3, W(0)), W(6)) * W(1.0 / 6); }
  TF_INLINE W derivative(W x, W) const {
    return x <= -3 ? W(0) : x < 3 ? x * W(1.0 / 3) + W(0.5) : W(1);
  }
};

template <class W>
struct Silu {
  static constexpr bool kHasPower = true;

  TF_INLINE W power(W x) const { return exponential(-x); }
  TF_INLINE W value(W x, W e) const { return quotient(x, 1 + e); }
  TF_INLINE W derivative(W x, W e) const {
    const W s = quotient(W(1), 1 + e);
    return s * (1 + x * (1 - s));
  }
};

template <class W>
struct Gelu {
  static constexpr bool kHasPower = true;

  TF_INLINE W power(W x) const { return exponential(W(-0.5) * x * x); }
  TF_INLINE W value(W x, W e) const { return x * normal_cdf(x, e); }
  TF_INLINE W derivative(W x, W e) const {
    return normal_cdf(x, e) + x * e * W(0.39894228040143268);
  }
};

// (1 + tanh(y)) / 2 is 1 / (1 + exp(-2 y)).
template <class W>
struct TanhGelu {
  static constexpr bool kHasPower = true;
  static constexpr W kLinear = W(1.5957691216057308), kCubic = W(0.044715 * 1.5957691216057308);

  TF_INLINE W power(W x) const { return exponential(-x * (kLinear + kCubic * x * x)); }
  TF_INLINE W value(W x, W e) const { return quotient(x, 1 + e); }
  TF_INLINE W derivative(W x, W e) const {
    const W s = quotient(W(1), 1 + e);
    x = greater(x, W(-1000));  // its cube would outweigh the saturated `s`
    return s * (1 + x * (1 - s) * (kLinear + 3 * kCubic * x * x));
  }
};

struct Activation {
  enum Kind : int32_t { kPiecewise, kSilu, kHardswish, kGelu, kTanhGelu };

  Kind kind;
  double negative_slope, limit;

  bool has_power() const { return kind != kPiecewise && kind != kHardswish; }

  // Calls `f` with this activation for arithmetic in W.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class W, class F>
  TF_INLINE void with(F&& f) const {
    switch (kind) {
      case kSilu:
        return f(Silu<W>{});
      case kHardswish:
        return f(Hardswish<W>{});
      case kGelu:
        return f(Gelu<W>{});
      case kTanhGelu:
        return f(TanhGelu<W>{});
      default:
        return f(Piecewise<W>{W(negative_slope), W(limit)});
    }
  }
};

}  // namespace torchfast
