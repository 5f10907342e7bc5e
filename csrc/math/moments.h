// How a rule's moments are stored between steps. The reference is ops/optim/moments.py.
//
// A format keeps `kArrays` arrays of `Stored`, each laid out as the weights are. For one element:
//   load(stored, moments)          gives the values that a rule works on;
//   finish(moments)                brings the rule's results into the form that `store` takes;
//   store(stored, moments, noise)  rounds them, with one word of noise for each moment.
// `Usual` has the same results with less work, as long as RangeCheck accepts the second moment
// before and after the step.
#pragma once

#include "math/approximate.h"
#include "math/rules/rule.h"

namespace torchfast {

enum class MomentFormat : int32_t { kFull, kBFloat16, kPacked };

// One array for each moment, in the type of the arithmetic, so that nothing is rounded.
template <class Compute, int kMoments>
struct FullMoments {
  using Stored = Compute;
  using Math = ExactMath;
  using Usual = FullMoments;
  static constexpr int kArrays = kMoments;

  static TF_INLINE void load(const Stored* stored, Compute* moments) {
    for (int k = 0; k < kArrays; ++k) moments[k] = stored[k];
  }

  static TF_INLINE void finish(Compute*) {}

  static TF_INLINE void store(Stored* stored, const Compute* moments, const uint32_t*) {
    for (int k = 0; k < kArrays; ++k) stored[k] = moments[k];
  }
};

// One bfloat16 array for each moment, rounded stochastically.
template <int kMoments>
struct BFloat16Moments {
  using Stored = BFloat16;
  using Math = ApproximateMath<false>;
  using Usual = BFloat16Moments;
  static constexpr int kArrays = kMoments;

  static TF_INLINE void load(const Stored* stored, float* moments) {
    for (int k = 0; k < kArrays; ++k) moments[k] = upcast(stored[k]);
  }

  static TF_INLINE void finish(float*) {}

  static TF_INLINE void store(Stored* stored, const float* moments, const uint32_t* noise) {
    stored[0] = round_stochastically<BFloat16>(moments[0], noise[0]);
    if constexpr (kArrays >= 2) {
      // The second moment is never negative, so one minimum keeps the noise from changing a NaN. It
      // is a divisor, so below bfloat16's range it rounds up.
      const int32_t bits = lesser(bit_cast<uint32_t>(moments[1]), kFloatNaN);
      const uint32_t addend = (noise[1] | all_bits_if(bits < 0x10000)) >> 16;
      stored[1] = {uint16_t((bits + addend) >> 16)};
    }
  }
};

// Tells whether `Usual` covers the second moments that it is given.
struct RangeCheck {
  uint32_t largest = 0;  // as bits, so that NaN is above all numbers

  TF_INLINE void add(float second) { largest = greater(largest, bit_cast<uint32_t>(second)); }
  TF_INLINE bool is_usual() const { return largest <= bit_cast<uint32_t>(0x1p24f); }
};

// Both of Adam's moments in one word of 16 bits. docs/reference/optim.md describes the format:
//
//   bit 15       the sign of the first moment
//   bits 14-6    the code of the root of the second moment
//   bits 5-0     the code of the first moment's size, relative to the power of two below that root
//
// A code is a float's exponent and three bits of its mantissa, counted from the least value. The
// code below keeps it at that place in a float's bits, where one code is kOneCode.
template <bool kTakesAnyValue = true>
struct PackedMoments {
  using Stored = BFloat16;
  using Math = ApproximateMath<true>;  // the least root is far above the subnormal numbers
  using Usual = PackedMoments<false>;
  static constexpr int kArrays = 1;

  static constexpr int32_t kOneCode = 1 << 20;
  static constexpr int32_t kLeastRoot = (127 - 44) << 23;
  // From this code on, which is a root of 2^13, a code is a whole octave.
  static constexpr int32_t kKnee = 456 * kOneCode;
  static constexpr int32_t kInfiniteRoot = 507 * kOneCode;  // 2^64, whose square overflows
  // 1/16 is added to the size, which makes 0 exact and spaces the least codes evenly.
  static constexpr int32_t kSizeOffset = (127 - 4) << 23;
  static constexpr int32_t kLargestSize = 63 * kOneCode;
  static constexpr uint32_t kSign = 1u << 31;

  static TF_INLINE void load(const Stored* stored, float* moments) {
    const uint32_t word = uint32_t{stored->bits} << 16;
    const int32_t code = word >> 2 & 511 * kOneCode;
    const uint32_t root = root_bits(code) | all_bits_if(kTakesAnyValue && code > kInfiniteRoot);
    const float size = as_float(kSizeOffset + (word << 4 & kLargestSize)) - as_float(kSizeOffset);
    moments[0] = size * as_float((root & kFloatInfinity) | (word & kSign));
    moments[1] = as_float(root) * as_float(root);
  }

  // Adam takes the same root, so the compiler computes it once.
  static TF_INLINE void finish(float* moments) { moments[1] = Math::root(moments[1]); }

  static TF_INLINE void store(Stored* stored, const float* moments, const uint32_t* noise) {
    const float first = moments[0], root = moments[1];
    int32_t code = greater(bit_cast<int32_t>(root), kLeastRoot) - kLeastRoot;
    if constexpr (kTakesAnyValue) code = lesser(code, (code >> 3) + kKnee - kKnee / 8);
    code += noise[1] >> 12;
    if constexpr (kTakesAnyValue) code = lesser(code & -kOneCode, kInfiniteRoot);

    const float per_unit = as_float((254u << 23) - (root_bits(code) & kFloatInfinity));
    const uint32_t shifted =
        bit_cast<uint32_t>(Math::multiply_add(std::fabs(first), per_unit, as_float(kSizeOffset)));
    const int32_t size = lesser(int32_t(shifted - kSizeOffset + (noise[0] >> 12)), kLargestSize);

    const uint32_t word =
        (bit_cast<uint32_t>(first) & kSign) | (code & -kOneCode) << 2 | uint32_t(size) >> 4;
    const float probe = (first - first) + root;  // NaN also if the first moment is infinite
    stored->bits = uint16_t((kTakesAnyValue && probe != probe ? kFloatNaN : word) >> 16);
  }

 private:
  static TF_INLINE float as_float(uint32_t bits) { return bit_cast<float>(bits); }

  static TF_INLINE uint32_t root_bits(int32_t code) {
    return kLeastRoot + code + (kTakesAnyValue ? 7 * greater(code - kKnee, 0) : 0);
  }
};

}  // namespace torchfast
