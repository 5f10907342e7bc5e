// How a rule's moments are stored between steps. The twin is ops/optim/moments.py.
//
// A format keeps `kArrays` arrays of `Stored`, each laid out as the weights are. It turns element i
// of those into the wide values that a rule works on, and back.
#pragma once

#include "math/rules/rule.h"

namespace torchfast {

enum class MomentFormat : int32_t { kWide, kBFloat16, kPacked };

// The random bits that round the moments of one element in one step.
//
// The first moment jumps about, and gets independent noise. The second creeps, by far less than its
// precision, and independent noise would make it a random walk. Its noise advances by the golden
// ratio from step to step, which covers the range evenly, so that roundings up and down alternate.
struct MomentNoise {
  static constexpr uint32_t kPerStep = 0x9e3779b9u;     // 2^32 over the golden ratio
  static constexpr uint32_t kPerElement = 0x6a09e667u;  // 2^32 times the fraction of sqrt(2)

  uint32_t independent;  // 16 bits
  uint32_t even;         // 32 bits, of which the highest count most
};

// One array for each moment, in the type of the arithmetic, so that nothing is rounded.
template <class Wide, int kMoments>
struct WideMoments {
  using Stored = Wide;
  static constexpr int kArrays = kMoments;

  static TF_INLINE void load(const Stored* first, const Stored* second, int64_t i, Wide* moments) {
    if constexpr (kArrays >= 1) moments[0] = first[i];
    if constexpr (kArrays >= 2) moments[1] = second[i];
  }

  static TF_INLINE void store(Stored* first, Stored* second, int64_t i, const Wide* moments,
                              MomentNoise) {
    if constexpr (kArrays >= 1) first[i] = moments[0];
    if constexpr (kArrays >= 2) second[i] = moments[1];
  }
};

// One bfloat16 array for each moment, rounded stochastically.
template <int kMoments>
struct BFloat16Moments {
  using Stored = BFloat16;
  static constexpr int kArrays = kMoments;

  static TF_INLINE void load(const Stored* first, const Stored* second, int64_t i, float* moments) {
    moments[0] = widen(first[i]);
    if constexpr (kArrays >= 2) moments[1] = widen(second[i]);
  }

  static TF_INLINE void store(Stored* first, Stored* second, int64_t i, const float* moments,
                              MomentNoise noise) {
    first[i] = truncate_with(moments[0], noise.independent);
    if constexpr (kArrays >= 2) {  // it is a divisor, so below bfloat16's range it rounds up
      const bool is_tiny = bit_cast<uint32_t>(moments[1]) >> 16 == 0;
      second[i] = truncate_with(moments[1], is_tiny ? 0xffff : noise.even >> 16);
    }
  }
};

// Both of Adam's moments in one word of 16 bits. docs/reference/optim.md describes the format:
//
//   bit 15       the sign of the first moment
//   bits 14-6    the code of the root of the second moment
//   bits 5-0     the code of the first moment's size, relative to the power of two below that root
//
// A code is a float's bits above kDropped, counted from those of the least value.
struct PackedMoments {
  using Stored = BFloat16;
  static constexpr int kArrays = 1;

  static constexpr int kDropped = 20;  // which leaves 3 bits of mantissa
  static constexpr int32_t kOneCode = 1 << kDropped;
  static constexpr int32_t kLeastRoot = (127 - 44) << 23;
  // From this code on, which is a root of 2^13, a code is a whole octave.
  static constexpr int32_t kKnee = 456;
  static constexpr int32_t kInfiniteRoot = 507;  // 2^64, whose square overflows
  // 1/16 is added to the size, which makes 0 exact and spaces the least codes evenly.
  static constexpr int32_t kSizeOffset = (127 - 4) << 23;
  static constexpr int32_t kLargestSize = 63;
  static constexpr uint32_t kNotANumber = 0x7fc0;

  static TF_INLINE void load(const Stored* words, const Stored*, int64_t i, float* moments) {
    const uint32_t word = words[i].bits;
    const int32_t code = word >> 6 & 511;
    const uint32_t root = root_bits(code);
    const float size = as_float(kSizeOffset + ((word & 63) << kDropped)) - as_float(kSizeOffset);
    const uint32_t poison = code > kInfiniteRoot ? kNotANumber << 16 : 0;
    moments[0] = size * as_float((root & kFloatInfinity) | word >> 15 << 31 | poison);
    moments[1] = as_float(root | poison) * as_float(root | poison);
  }

  static TF_INLINE void store(Stored* words, Stored*, int64_t i, const float* moments,
                              MomentNoise noise) {
    const float first = moments[0], root = std::sqrt(moments[1]);
    const int32_t fine = greater(magnitude_bits(root), kLeastRoot) - kLeastRoot;
    const int32_t position = lesser(fine, (fine >> 3) + kKnee * (kOneCode - kOneCode / 8));
    const int32_t code = lesser((position + int32_t(noise.even >> 12)) >> kDropped, kInfiniteRoot);

    const float per_unit = as_float((254u << 23) - (root_bits(code) & kFloatInfinity));
    const float shifted = std::fabs(first) * per_unit + as_float(kSizeOffset);
    const int32_t exact = magnitude_bits(shifted) - kSizeOffset;
    // Rounding to nearest halves the noise. It is unbiased only for a size that a gradient has
    // moved; decay alone moves it by less than two codes.
    const int32_t moved = exact - ((words[i].bits & 63) << kDropped);
    const bool has_jumped = uint32_t(moved + 2 * kOneCode) > 4 * kOneCode;
    const int32_t addend = has_jumped ? kOneCode / 2 : noise.independent << 4;
    const int32_t size = lesser((exact + addend) >> kDropped, kLargestSize);

    const uint32_t word = bit_cast<uint32_t>(first) >> 31 << 15 | code << 6 | size;
    const float probe = (first - first) + root;  // NaN also if the first moment is infinite
    words[i].bits = uint16_t(probe == probe ? word : kNotANumber);
  }

 private:
  static TF_INLINE float as_float(uint32_t bits) { return bit_cast<float>(bits); }

  static TF_INLINE int32_t magnitude_bits(float x) {
    return bit_cast<uint32_t>(x) & kFloatMagnitude;
  }

  static TF_INLINE uint32_t root_bits(int32_t code) {
    return kLeastRoot + (greater(code, 8 * code - 7 * kKnee) << kDropped);
  }
};

}  // namespace torchfast
