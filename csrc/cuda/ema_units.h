// One thread's part of an EMA update. The kernels of ema.cu and ema_lists.cu differ only in how
// they find their tensor.
#pragma once

#include <map>

#include "cuda/ema.h"
#include "cuda/pack.h"

namespace torchfast::cuda {

// A is the type of the averages, and S that of the source.
template <class A, class S, bool kSeveralAverages = false>
struct EmaUnits {
  using Average = A;
  using Source = S;

  // The elements of a unit: 16 bytes of the smaller type, and so a multiple of 16 of the larger.
  static constexpr int kWidth = 16 / (sizeof(A) < sizeof(S) ? sizeof(A) : sizeof(S));

  // The fastest settings on an H200. Kernels that hold more per unit do better with fewer units,
  // and stochastic rounding, which computes the most, with more blocks on a multiprocessor.
  static constexpr int kPerThread =
      kSeveralAverages || (std::is_same_v<A, float> && sizeof(S) == 2) ? 2 : 4;
  static constexpr int kMinBlocks =
      std::is_same_v<A, BFloat16> && std::is_same_v<S, BFloat16> ? kRoundingBlocks : 1;
  static constexpr int64_t kPerBlock = kThreads * kPerThread;

  // Finds how many leading elements to skip so that the source and all averages are 16-byte
  // aligned.
  static EmaItem item_of(const EmaSegment& segment, int averages) {
    for (int head = 0; head < kWidth; ++head) {
      uintptr_t bits = uintptr_t(segment.source) + head * sizeof(S);
      for (int k = 0; k < averages; ++k) bits |= uintptr_t(segment.averages[k]) + head * sizeof(A);
      if (bits % 16 == 0) return {segment, (kWidth - head) % kWidth, true};
    }
    return {segment, 0, false};
  }

  static int64_t count(const EmaItem& item) {
    return divide_up(item.shift + item.segment.size, kWidth);
  }

  // Whether `units` units from `unit` on are aligned and lie wholly inside the item.
  static TF_DEVICE bool are_whole(const EmaItem& item, int64_t unit, int64_t units) {
    const int64_t begin = unit * kWidth - item.shift;
    return item.aligned && begin >= 0 && begin + units * kWidth <= item.segment.size;
  }

  // Updates whole units that lie kThreads apart, so that the accesses of a warp are contiguous.
  template <int kUnits>
  static TF_DEVICE void update_whole(const EmaItem& item, int averages, const EmaStep& step,
                                     int64_t unit) {
    constexpr int64_t kApart = kThreads * kWidth;
    const int64_t begin = unit * kWidth - item.shift;
    const S* source = static_cast<const S*>(item.segment.source) + begin;
    Pack<S, kWidth> sources[kUnits];
    TF_UNROLL for (int n = 0; n < kUnits; ++n) sources[n].load(source + n * kApart);
    for (int k = 0; k < averages; ++k) {
      const Blend<A, S> blend(item.segment, step, k);
      A* average = static_cast<A*>(item.segment.averages[k]) + begin;
      Pack<A, kWidth> packs[kUnits];
      TF_UNROLL for (int n = 0; n < kUnits; ++n) packs[n].load(average + n * kApart);
      TF_UNROLL for (int n = 0; n < kUnits; ++n) {
        blend(packs[n].values, sources[n].values, begin + n * kApart, kWidth);
        packs[n].store(average + n * kApart);
      }
    }
  }

  // Updates one unit, which may be unaligned or reach past either end of the tensor.
  static TF_DEVICE void update(const EmaItem& item, int averages, const EmaStep& step,
                               int64_t unit) {
    if (are_whole(item, unit, 1)) return update_whole<1>(item, averages, step, unit);
    const int64_t begin = greater(unit * kWidth - item.shift, int64_t{0});
    const int64_t end = lesser((unit + 1) * kWidth - item.shift, item.segment.size);
    if (is_float(item.segment.source_type)) {
      update_elements<A, S>(item.segment, averages, step, begin, end);
    } else {
      update_elements<uint8_t, uint8_t>(item.segment, averages, step, begin, end);
    }
  }

  template <class To, class From>
  static TF_DEVICE void update_elements(const EmaSegment& segment, int averages,
                                        const EmaStep& step, int64_t begin, int64_t end) {
    for (int k = 0; k < averages; ++k) {
      Blend<To, From>(segment, step, k)(static_cast<To*>(segment.averages[k]) + begin,
                                        static_cast<const From*>(segment.source) + begin, begin,
                                        end - begin);
    }
  }
};

// The positions of the segments that are not empty, by their pair of dtypes. Bytes come last.
inline auto group_by_types(const std::vector<EmaSegment>& segments) {
  std::map<std::pair<DType, DType>, std::vector<size_t>> groups;
  for (size_t i = 0; i < segments.size(); ++i) {
    const EmaSegment& segment = segments[i];
    if (segment.size > 0) groups[{segment.average_type, segment.source_type}].push_back(i);
  }
  return groups;
}

}  // namespace torchfast::cuda
