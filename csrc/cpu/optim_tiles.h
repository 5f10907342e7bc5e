// The CPU's loops over one parameter. They work on tiles of a constant length, which the compiler
// vectorises without a remainder.
#pragma once

#include <algorithm>

#include "core/isa.h"
#include "math/optim.h"

namespace torchfast::cpu {

// The averages are updated right after each short tile of weights, so that all arrays stream
// through memory together. That and the prefetch gain a tenth over tiles of 256 elements or more.
// Two loops over a tile need a longer one.
template <class Step>
constexpr int kTile = sizeof(typename Step::Stored) == 2 ? kNoiseGroup : kNoiseGroup / 2;
constexpr uintptr_t kPrefetchBytes = 512;

template <int kCount, class T>
TF_INLINE void prefetch_after(const T* elements) {
  for (uintptr_t line = 0; line < kCount * sizeof(T); line += 64) {
    prefetch(uintptr_t(elements) + kPrefetchBytes + line);
  }
}

// The arrays of one parameter, from some element on. Those that it does not have are null.
template <class Step>
struct StepArrays {
  typename Step::Weight* weights;
  const typename Step::Gradient* gradients;
  typename Step::Stored* moments[kMaxMoments];
  float* average;

  TF_INLINE StepArrays operator+(int64_t n) const {
    return {weights + n,
            gradients + n,
            {Step::kArrays >= 1 ? moments[0] + n : nullptr,
             Step::kArrays >= 2 ? moments[1] + n : nullptr},
            average != nullptr ? average + n : nullptr};
  }
};

// Two neighbouring elements. Two of 16 bits move as one word, so that the loop has only lanes of 32
// bits, and needs no shuffles to convert them.
template <class T>
struct Neighbours {
  T even, odd;

  static TF_INLINE Neighbours at(const T* array, int pair) {
    if constexpr (sizeof(T) == 2) {
      uint32_t word;
      memcpy(&word, array + 2 * pair, sizeof word);
      return {{uint16_t(word)}, {uint16_t(word >> 16)}};
    } else {
      return {array[2 * pair], array[2 * pair + 1]};
    }
  }

  TF_INLINE void store(T* array, int pair) const {
    if constexpr (sizeof(T) == 2) {
      const uint32_t word = even.bits | uint32_t{odd.bits} << 16;
      memcpy(array + 2 * pair, &word, sizeof word);
    } else {
      array[2 * pair] = even, array[2 * pair + 1] = odd;
    }
  }
};

// Steps a tile with 16-bit moments. Computing and rounding are separate loops, since one loop has a
// longer chain of dependent instructions than a core can overlap with the next iteration.
//
// Returns false, having written nothing, if `Coding` does not cover the tile's values.
template <class Coding, class Step>
TF_INLINE bool step_tile_in_two_loops(const Step& step, const StepArrays<Step> tile,
                                      uint32_t index) {
  using Weight = typename Step::Weight;
  using Stored = typename Step::Stored;
  constexpr int kPairs = kTile<Step> / 2, kLast = Step::kArrays - 1;
  alignas(64) float weights[2][kPairs], first[2][kPairs], second[2][kPairs];
  RangeCheck range;

  TF_KEEP_LOOP
  for (int i = 0; i < kPairs; ++i) {
    const auto w = Neighbours<Weight>::at(tile.weights, i);
    const auto g = Neighbours<typename Step::Gradient>::at(tile.gradients, i);
    const auto m = Neighbours<Stored>::at(tile.moments[0], i);
    const auto v = Neighbours<Stored>::at(tile.moments[kLast], i);
    const auto compute = [&](int side, Weight weight, auto gradient, Stored stored_first,
                             Stored stored_second) TF_INLINE_LAMBDA {
      const Stored stored[] = {stored_first, stored_second};
      float moments[kMaxMoments] = {};
      weights[side][i] = step.template apply<Coding>(weight, gradient, stored, moments, range);
      first[side][i] = moments[0], second[side][i] = moments[1];
    };
    compute(0, w.even, g.even, m.even, v.even);
    compute(1, w.odd, g.odd, m.odd, v.odd);
  }
  if (!range.is_usual()) return false;

  const ElementNoise noise = step.noise_from(index);
  TF_INDEPENDENT_ITERATIONS TF_UNROLL_VECTORS for (int i = 0; i < kPairs; ++i) {
    const auto round = [&](int side, Stored* stored) TF_INLINE_LAMBDA {
      const float moments[] = {first[side][i], second[side][i]};
      return Step::template round<Coding>(weights[side][i], moments, stored, noise, 2 * i + side);
    };
    Stored even[kMaxMoments], odd[kMaxMoments];
    Neighbours<Weight>{round(0, even), round(1, odd)}.store(tile.weights, i);
    Neighbours<Stored>{even[0], odd[0]}.store(tile.moments[0], i);
    if constexpr (kLast == 1) Neighbours<Stored>{even[1], odd[1]}.store(tile.moments[1], i);
  }
  return true;
}

template <class Coding, class Step>
TF_INLINE bool step_tile(const Step& step, const StepArrays<Step> tile, uint32_t index) {
  if constexpr (sizeof(typename Step::Stored) == 2) {
    return step_tile_in_two_loops<Coding>(step, tile, index);
  } else {
    return step.run(tile.weights, tile.gradients, tile.moments[0], tile.moments[1], index,
                    kTile<Step>);
  }
}

// Steps `tiles` tiles, from element number `index` on. Each is blended into the average, if any.
template <class Step>
void step_whole_tiles(const Step step, const StepArrays<Step> arrays,
                      const Blend<float, typename Step::Weight> blend, int64_t index,
                      int64_t tiles) {
  vectorised([=] {
    using Format = typename Step::Format;
    for (int64_t i = 0; i < tiles * kTile<Step>; i += kTile<Step>) {
      const StepArrays<Step> tile = arrays + i;
      prefetch_after<kTile<Step>>(tile.weights);
      prefetch_after<kTile<Step>>(tile.gradients);
      for (int k = 0; k < Step::kArrays; ++k) prefetch_after<kTile<Step>>(tile.moments[k]);
      const uint32_t first =
          uint32_t(index + i) / kTile<Step> * kTile<Step>;  // tells the compiler it is aligned
      bool is_done = false;
      if constexpr (kHasOptions<typename Step::Rule>) {
        is_done = !step.rule.has_options() &&
                  step_tile<typename Format::Usual>(step.without_options(), tile, first);
      }
      if (!is_done) step_tile<Format>(step, tile, first);
      if (tile.average == nullptr) continue;
      prefetch_after<kTile<Step>>(tile.average);
      blend(tile.average, tile.weights, index + i, kTile<Step>);
    }
  });
}

// Steps the elements from `begin`, which is a multiple of kNoiseGroup, to `end`. The last few are
// padded to a whole tile.
template <class Step>
void step_tiles(const Step& step, const StepArrays<Step>& arrays,
                const Blend<float, typename Step::Weight>& blend, int64_t begin, int64_t end) {
  const int64_t rest = (end - begin) % kTile<Step>, last = end - rest;
  if (last > begin)
    step_whole_tiles(step, arrays + begin, blend, begin, (last - begin) / kTile<Step>);
  if (rest == 0) return;

  typename Step::Weight weights[kTile<Step>] = {};
  typename Step::Gradient gradients[kTile<Step>] = {};
  typename Step::Stored moments[kMaxMoments][kTile<Step>] = {};
  const StepArrays<Step> tail = arrays + last;
  std::copy_n(tail.weights, rest, weights);
  std::copy_n(tail.gradients, rest, gradients);
  for (int k = 0; k < Step::kArrays; ++k) std::copy_n(tail.moments[k], rest, moments[k]);
  step_whole_tiles(step, {weights, gradients, {moments[0], moments[1]}, nullptr}, blend, last, 1);
  std::copy_n(weights, rest, tail.weights);
  for (int k = 0; k < Step::kArrays; ++k) std::copy_n(moments[k], rest, tail.moments[k]);
}

}  // namespace torchfast::cpu
