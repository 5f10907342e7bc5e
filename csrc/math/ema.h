// average -= weight * (average - source), where weight = 1 - decay.
#pragma once

#include <cmath>

#include "math/noise.h"

namespace torchfast {

constexpr int kMaxAverages = 8;

// One source tensor and its averages, all dense and of one layout.
struct EmaSegment {
  const void* source;
  void* averages[kMaxAverages];
  int64_t size;       // in elements; in bytes if the dtypes are kOther
  DType source_type;  // kOther on both sides: the bytes are copied
  DType average_type;
  uint32_t salt;  // gives each tensor its own rounding noise
  bool copy;      // copy the source instead of averaging it
};

// The values that change from one update to the next. All are doubles, because the struct may be
// part of a float64 tensor.
struct EmaStep {
  double active;  // 0 leaves everything as it is, also the tensors that are copied
  double noise;   // a counter that selects the rounding noise; negative rounds to nearest
  double weights[kMaxAverages];  // 1 - decay, for each average
};

// A step that the host knows, or one that a kernel reads from device memory when it runs.
struct EmaStepSource {
  EmaStep known;
  const EmaStep* on_device = nullptr;

  TF_INLINE const EmaStep& get() const { return on_device != nullptr ? *on_device : known; }
};

// The update of one average of one segment. A is the average's type and S the source's.
template <class A, class S>
struct Blend {
  using Compute = decltype(upcast(A{}) + upcast(S{}));

  Compute weight = 0;
  bool stochastic = false;
  uint32_t key = 0;

  Blend() = default;

  // `segment` is anything with an EmaSegment's `copy` and `salt`.
  template <class Segment>
  TF_INLINE Blend(const Segment& segment, const EmaStep& step, int average)
      : weight(segment.copy ? 1 : Compute(step.weights[average])),
        stochastic(sizeof(A) == 2 && step.noise >= 0 && weight != 1),
        key(stochastic ? noise_key(uint32_t(int64_t(step.noise)), segment.salt, average) : 0) {}

  // False if the average stays as it is, or is a copy.
  TF_INLINE bool is_mixing() const { return weight != 0 && weight != 1; }

  // The formula gives NaN if the average is not finite, or if the source is NaN. Such an average,
  // like the initial value of a running minimum, would never recover, and takes the source. A NaN
  // in the source leaves the average as it is. The order of the operands keeps the sign of -0.
  TF_INLINE Compute moved(A average, S source) const {
    const Compute a = upcast(average), s = upcast(source), blended = a - weight * (a - s);
    const Compute otherwise = s == s ? s : a;
    return blended == blended ? blended : otherwise;
  }

  // Updates `count` elements, of which the first is number `index` of its tensor. The noise
  // depends on that number alone, so not on how the work is divided.
  TF_INLINE void operator()(A* __restrict average, const S* __restrict source, int64_t index,
                            int64_t count) const {
    if (weight == 0) return;
    if (weight == 1) {
      for (int64_t i = 0; i < count; ++i) average[i] = downcast<A>(upcast(source[i]));
    } else if (!stochastic) {
      for (int64_t i = 0; i < count; ++i) average[i] = downcast<A>(moved(average[i], source[i]));
    } else if constexpr (sizeof(A) == 2) {
      uint32_t counter = key + uint32_t(index);
      for (int64_t i = 0; i < count; ++i, ++counter) {
        average[i] = round_stochastically<A>(moved(average[i], source[i]), mix(counter));
      }
    }
  }
};

// Integer and boolean tensors.
template <>
struct Blend<uint8_t, uint8_t> {
  template <class Segment>
  TF_INLINE Blend(const Segment&, const EmaStep&, int) {}

  TF_INLINE void operator()(uint8_t* __restrict average, const uint8_t* __restrict source, int64_t,
                            int64_t count) const {
    for (int64_t i = 0; i < count; ++i) average[i] = source[i];
  }
};

// Whether the source is finite in [begin, end). An infinity that equals its average, as in a
// constant mask of -inf, is allowed. The average is read only if the source has a non-finite value.
template <class A, class S>
TF_INLINE bool source_is_finite(const EmaSegment& segment, int64_t begin, int64_t end) {
  int bad = 0;
  if constexpr (!std::is_same_v<S, uint8_t>) {
    const S* source = static_cast<const S*>(segment.source);
    const A* average = static_cast<const A*>(segment.averages[0]);
    for (int64_t i = begin; i < end; ++i) bad |= !is_finite(source[i]);
    if (!bad) return true;
    bad = 0;
    for (int64_t i = begin; i < end; ++i) {
      bad |= int(!is_finite(source[i])) & (upcast(source[i]) != upcast(average[i]));
    }
  }
  return !bad;
}

// A model's averages are never float16, so the optimizer's pass has no code for that.
TF_INLINE bool is_average_type(DType dtype) { return dtype <= DType::kBFloat16; }

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
TF_INLINE void with_average_type(DType dtype, F&& f) {
  if (dtype == DType::kFloat32) return f(float{});
  dtype == DType::kFloat64 ? f(double{}) : f(BFloat16{});
}

// Calls `f(A{}, S{})` with the types of the segment's averages and source.
template <class F>
void with_segment_types(const EmaSegment& segment, F&& f) {
  if (!is_float(segment.source_type)) return f(uint8_t{}, uint8_t{});
  with_float_type(segment.average_type,
                  [&](auto a) { with_float_type(segment.source_type, [&](auto s) { f(a, s); }); });
}

}  // namespace torchfast
