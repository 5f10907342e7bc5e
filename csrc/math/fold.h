// Per output channel: scale = gamma / sqrt(var + eps), weight *= scale and
// bias = scale * (bias - mean) + beta, in double and rounded once.
//
// A fold takes two passes over the index range [0, size()): the channels, then the weight's
// elements in memory order. The check pass writes only scratch memory, so that a fault in any
// layer is found before any layer changes.
#pragma once

#include <cfloat>
#include <cmath>

#include "math/channel_values.h"

namespace torchfast {

// In the order in which they are reported. Python has the messages, in ops/fold.py.
enum FoldFault : int { kBadStatistic, kFoldOverflow, kNoFoldFault };

// A subnormal float32 weight slows inference several times, so it becomes zero.
template <class T>
TF_INLINE T round_folded(double x) {
  const T rounded = downcast<T>(x);
  if constexpr (std::is_same_v<T, float>) return fabsf(rounded) < FLT_MIN ? 0.0f : rounded;
  return rounded;
}

// Calls `f(i)` for each of `count` values. On the CPU it prefetches, since the hardware's own
// prefetcher stops at the end of each page.
template <class T, class F>
TF_INLINE void for_each_value(const T* values, int64_t count, F f) {
  int64_t i = 0;
#ifndef __CUDA_ARCH__
  constexpr int64_t kTile = 256 / sizeof(T);
  constexpr uintptr_t kPrefetchBytes = 2048;
  for (; i + kTile <= count; i += kTile) {
    for (uintptr_t line = 0; line < 256; line += 64) {
      prefetch(uintptr_t(values + i) + kPrefetchBytes + line);
    }
    for (int64_t k = 0; k < kTile; ++k) f(i + k);
  }
#endif
  for (; i < count; ++i) f(i);
}

struct FoldJob {
  void* weight;  // dense
  DType dtype;
  ChannelValues bias, mean, var, gamma, beta;
  double eps;
  int64_t numel;
  // Element i has channel (i / group_stride % groups) * width + i / channel_stride % width.
  // Only a transposed convolution needs more than one group here.
  int64_t groups, group_stride, width, channel_stride;
  int64_t first_channel;  // of this job, in the scratch memory

  struct Scratch {
    double scale, bias;
  };

  TF_INLINE int64_t channels() const { return groups * width; }
  TF_INLINE int64_t size() const { return channels() + numel; }

  TF_INLINE FoldFault check(int64_t begin, int64_t end, Scratch* scratch) const {
    FoldFault fault = kNoFoldFault;
    for (int64_t c = begin; c < lesser(end, channels()); ++c) {
      fault = lesser(fault, check_channel(c, scratch[first_channel + c]));
    }
    for_each_run(begin, end, [&](int64_t channel, auto* values, int64_t count) {
      if (overflows(values, count, scale_of(channel))) fault = lesser(fault, kFoldOverflow);
    });
    return fault;
  }

  TF_INLINE void apply(int64_t begin, int64_t end, const Scratch* scratch) const {
    scratch += first_channel;
    for (int64_t c = begin; c < lesser(end, channels()); ++c) {
      with_float_type(bias.dtype, [&](auto type) {
        using T = decltype(type);
        static_cast<T*>(bias.data)[c * bias.stride] = round_folded<T>(scratch[c].bias);
      });
    }
    for_each_run(begin, end, [&](int64_t channel, auto* values, int64_t count) {
      using T = std::remove_pointer_t<decltype(values)>;
      const double scale = scratch[channel].scale;
      for_each_value(values, count,
                     [&](int64_t i) { values[i] = round_folded<T>(scale * upcast(values[i])); });
    });
  }

 private:
  TF_INLINE double scale_of(int64_t c) const { return gamma.get(c, 1) / sqrt(var.get(c) + eps); }

  TF_INLINE FoldFault check_channel(int64_t c, Scratch& out) const {
    const double old_bias = bias.get(c), mu = mean.get(c), shift = beta.get(c);
    out.scale = scale_of(c);
    out.bias = out.scale * (old_bias - mu) + shift;
    if (!is_finite(out.scale) || !is_finite(var.get(c)) || !is_finite(mu) || !is_finite(shift)) {
      return kBadStatistic;
    }
    const bool fits = with_float_type(
        bias.dtype, [&](auto type) { return is_finite(downcast<decltype(type)>(out.bias)); });
    return fits || !is_finite(old_bias) ? kNoFoldFault : kFoldOverflow;
  }

  // True if a finite value becomes infinite. Rounding is monotonic, so the largest one decides.
  template <class T>
  TF_INLINE static bool overflows(const T* values, int64_t count, double scale) {
    if (!(fabs(scale) > 1)) return false;  // a NaN is reported as a bad statistic
    // Magnitudes compare in the same order as their bit patterns.
    using Bits = std::conditional_t<sizeof(T) == 8, int64_t,
                                    std::conditional_t<sizeof(T) == 4, int32_t, int16_t>>;
    constexpr Bits kMagnitude = Bits(~uint64_t{0} >> (65 - 8 * sizeof(T)));
    const Bits infinity = bit_cast<Bits>(downcast<T>(HUGE_VALF));
    // Nearly always, every value is below half of one that would overflow. Then no difference is
    // negative, which a loop that vectorises can tell.
    const Bits near =
        bit_cast<Bits>(downcast<T>(upcast(bit_cast<T>(Bits(infinity - 1))) / fabs(2 * scale)));
    Bits differences = 0;
    for_each_value(values, count, [&](int64_t i) {
      differences |= near - 1 - (bit_cast<Bits>(values[i]) & kMagnitude);
    });
    if (differences >= 0) return false;
    Bits largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Bits magnitude = bit_cast<Bits>(values[i]) & kMagnitude;
      largest = greater(largest, Bits(magnitude & -Bits(magnitude < infinity)));
    }
    return !is_finite(downcast<T>(scale * upcast(bit_cast<T>(largest))));
  }

  // Calls `f(channel, values, count)` on the stretches of weights that have one channel.
  template <class F>
  TF_INLINE void for_each_run(int64_t begin, int64_t end, F&& f) const {
    begin = greater(begin - channels(), int64_t{0});
    end -= channels();
    if (begin >= end) return;
    const int64_t run = lesser(group_stride, channel_stride);
    with_float_type(dtype, [&](auto type) {
      int64_t column = begin / channel_stride % width;
      for (int64_t i = begin, stop = begin - begin % run + run; i < end; i = stop, stop += run) {
        const int64_t channel =  // ungrouped layers skip the divisions
            groups == 1 ? column : i / group_stride % groups * width + i / channel_stride % width;
        f(channel, static_cast<decltype(type)*>(weight) + i, lesser(stop, end) - i);
        column = column + 1 == width ? 0 : column + 1;
      }
    });
  }
};

// Sets each job's `first_channel`, and returns the total number of channels.
inline int64_t number_channels(FoldJob* jobs, size_t count) {
  int64_t channels = 0;
  for (size_t i = 0; i < count; ++i) {
    jobs[i].first_channel = channels;
    channels += jobs[i].channels();
  }
  return channels;
}

// Orders faults by job, then by kind, so that a minimum picks the same one on every backend.
TF_INLINE int64_t fault_code(int64_t job, FoldFault fault) { return job * kNoFoldFault + fault; }
constexpr int64_t kNoFaultCode = INT64_MAX;

}  // namespace torchfast
