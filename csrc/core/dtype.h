// The four float formats, and conversions that give the same bits on the host and on a device.
// On the host they are free of branches and intrinsics, so that every instruction set can vectorise
// them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/compiler.h"

namespace torchfast {

enum class DType : int32_t { kFloat64, kFloat32, kBFloat16, kFloat16, kInt64, kOther };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

TF_INLINE bool is_float(DType dtype) { return dtype <= DType::kFloat16; }

// `dtype` must be a float dtype.
TF_INLINE int itemsize_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Calls `f` with a value of the C++ type that the float `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
TF_INLINE auto with_float_type(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat64:
      return f(double{});
    case DType::kFloat32:
      return f(float{});
    case DType::kBFloat16:
      return f(BFloat16{});
    default:
      return f(Float16{});
  }
}

template <class T>
TF_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TF_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
TF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `x | all_bits_if(c)` is one vector instruction less than a select.
TF_INLINE uint32_t all_bits_if(bool condition) { return condition ? ~0u : 0; }

constexpr uint32_t kFloatMagnitude = 0x7fffffff;
constexpr uint32_t kFloatInfinity = 0x7f800000;
constexpr uint32_t kFloatNaN = 0x7fc00000;
constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

TF_INLINE double upcast(double x) { return x; }
TF_INLINE float upcast(float x) { return x; }
TF_INLINE float upcast(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
TF_INLINE float upcast(Float16 x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  const int32_t magnitude = x.bits & 0x7fff;
  const uint32_t shifted = uint32_t(magnitude) << 13;
  const uint32_t subnormal = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  const uint32_t other = magnitude >= 0x7c00 ? shifted | kFloatInfinity : shifted + kFloat16Rebias;
  return bit_cast<float>(uint32_t(x.bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : other));
#endif
}

TF_INLINE bool is_finite(double x) { return x - x == 0; }
TF_INLINE bool is_finite(float x) { return x - x == 0; }
TF_INLINE bool is_finite(BFloat16 x) { return (x.bits & 0x7f80) != 0x7f80; }
TF_INLINE bool is_finite(Float16 x) { return (x.bits & 0x7c00) != 0x7c00; }

TF_INLINE BFloat16 to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {uint16_t((x == x ? bits + 0x7fff + (bits >> 16 & 1) : kFloatNaN) >> 16)};
}

TF_INLINE Float16 to_float16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & kFloatMagnitude;
  const uint32_t normal = (magnitude - kFloat16Rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last bit of 0.5f is worth 2^-24, float16's smallest step, so the adder does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t finite = magnitude < 0x38800000 ? subnormal : lesser(normal, uint32_t{0x7c00});
  return {uint16_t((bits >> 16 & 0x8000) | (magnitude > kFloatInfinity ? 0x7e00 : finite))};
}

// Truncates, and sets the last bit if anything was lost. Rounding the result to 16 bits then
// equals rounding `x` directly, which two roundings to nearest do not.
TF_INLINE float round_to_odd(double x) {
  const float nearest = float(x);
  const double back = nearest;
  const uint32_t overshot = x < 0 ? back < x : back > x;
  return bit_cast<float>((bit_cast<uint32_t>(nearest) - overshot) | uint32_t(back != x));
}

// One rounding, to nearest even, from float or double.
template <class To, class From>
TF_INLINE To downcast(From x) {
  if constexpr (std::is_floating_point_v<To>) {
    return To(x);
  } else if constexpr (std::is_same_v<From, double>) {
    return downcast<To>(round_to_odd(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(x);
  } else {
    return to_float16(x);
  }
}

// Rounds to 16 bits without bias, so that changes below the precision still add up. The highest
// bits of `noise` are used. For float and double it rounds to nearest.
template <class To, class From>
TF_INLINE To round_stochastically(From x, uint32_t noise) {
  if constexpr (std::is_floating_point_v<To>) {
    return To(x);
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    const uint32_t rounded = bit_cast<uint32_t>(float(x)) + (noise >> 16);
    return {uint16_t((rounded | all_bits_if(x != x)) >> 16)};
  } else {
    const uint32_t bits = bit_cast<uint32_t>(float(x));
    const int32_t magnitude = bits & kFloatMagnitude;
    // Adding float16's least normal number gives a subnormal one the spacing of that exponent.
    const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(magnitude) + 0x1p-14f) - (1 << 23);
    const int32_t exact = (magnitude < 0x38800000 ? subnormal : magnitude) - kFloat16Rebias;
    // Only a value whose nearest float16 is infinite may become infinite.
    const int32_t most = greater(exact + 0x1000, 0x7bff << 13);
    const int32_t finite = lesser(lesser(exact + int32_t(noise >> 19), most) >> 13, 0x7c00);
    return {uint16_t((bits >> 16 & 0x8000) | (x == x ? finite : 0x7e00))};
  }
}

}  // namespace torchfast
