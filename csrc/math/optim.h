// One step of an optimizer, whatever its rule. The twins are record.py and walk.py of ops/optim.
//
// A step has three stages. `decide` turns the sum of the gradients' squares into a StepRecord, and
// changes nothing else. `prepare` counts the step and finds each parameter's coefficients. Then one
// pass applies an ElementStep to each element, and the EMA's Blend to the result.
#pragma once

#include <cfloat>
#include <new>

#include "math/ema.h"
#include "math/moments.h"
#include "math/rules/all.h"

namespace torchfast {

// A parameter and its state, all dense and of one layout.
struct OptimSegment {
  void* weights;
  void* moments[kMaxMoments];  // null where there is no such array
  float* steps;                // these two may be null: see History
  float* started;
  int64_t size;
  DType dtype;
  int32_t rule;  // a position in `Rules`
  int32_t group;
  uint32_t salt;         // gives each parameter its own rounding noise
  MomentFormat format;   // only kWide for float64 weights; kPacked only for a rule of two moments
  DType gradient_dtype;  // differs from `dtype` only if one of the two is the rule's Scratch
};

// The averages that the same pass updates. `count` is 0 for a parameter that has none.
struct FusedAverages {
  EmaSegment segment;
  int32_t count;
};

// A parameter group's hyperparameters, in the order of its rule's `Hyper`. Each is a number, or a
// tensor that is read when the kernel runs.
struct GroupOptions {
  enum Kind : uint8_t { kNumber, kFloatTensor, kDoubleTensor };
  union Value {
    double number;
    const void* address;
  };

  Value values[kMaxHyperparameters];
  Kind kinds[kMaxHyperparameters];
  bool maximize;

  template <class Hyper>
  TF_INLINE Hyper read() const {
    constexpr int kCount = sizeof(Hyper) / sizeof(double);
    static_assert(kCount <= kMaxHyperparameters);
    struct {
      double each[kCount];
    } numbers;
    for (int k = 0; k < kCount; ++k) {
      numbers.each[k] = kinds[k] == kNumber        ? values[k].number
                        : kinds[k] == kFloatTensor ? *static_cast<const float*>(values[k].address)
                                                   : *static_cast<const double*>(values[k].address);
    }
    return bit_cast<Hyper>(numbers);
  }
};

// The results of the first stage, which all parameters share. It is stored in a float64 tensor.
struct StepRecord {
  double sum_of_squares;  // of the gradients before unscaling
  double norm;            // unscaled
  double factor;          // unscales and clips a gradient
  float skip, unscale;
};

// A limit on the gradient norm: a number, or a tensor that is read when the kernel runs.
struct NormLimit {
  double number;  // infinite for none
  const double* address;

  TF_INLINE double get() const { return address != nullptr ? *address : number; }
};

struct StepOptions {
  NormLimit max_norm, skip_norm;
  bool has_norm, skip_nonfinite;
  const float* grad_scale;  // these two are a GradScaler's, or null
  const float* found_inf;

  TF_INLINE StepRecord decide(double sum_of_squares) const {
    const double unscale = grad_scale != nullptr ? 1 / double(*grad_scale) : 1;
    const double norm = has_norm ? sqrt(sum_of_squares) * unscale : 0;
    const double limit = max_norm.get();
    const double clip = is_finite(limit) ? greater(limit, 0.0) / (norm + 1e-6) : 1;
    const bool skip = (found_inf != nullptr && *found_inf != 0) ||
                      (skip_nonfinite && !is_finite(norm)) || norm > skip_norm.get();
    // Written so that a norm of NaN gives a factor of NaN, as in clip_grad_norm_.
    return {sum_of_squares, norm, unscale * (clip > 1 ? 1 : clip), float(skip), float(unscale)};
  }
};

// A rule with its coefficients for one step of one parameter.
template <class Rule, class Wide>
struct PreparedRule {
  Rule rule;
  Wide gradient_factor;
  uint32_t key;    // selects the rounding noise
  uint32_t phase;  // the first element's `MomentNoise::even`
};

// Room for the PreparedRule of any rule.
struct Coefficients {
  alignas(16) char bytes[108];
  bool is_stepped;
};

// A step count is a float32, as torch's is, and adding 1 no longer changes it from here on.
constexpr float kExactSteps = 0x1p24f;

// Counts a step, and returns what seeds its rounding noise. Where the noise matters, a count past
// kExactSteps moves on to the next float, so that no two steps get the same noise.
TF_INLINE uint32_t count_step(float& steps, bool needs_noise) {
  if (steps < kExactSteps) return uint32_t(int64_t(steps += 1));
  if (needs_noise && steps < FLT_MAX) steps = bit_cast<float>(bit_cast<uint32_t>(steps) + 1);
  return bit_cast<uint32_t>(steps);
}

// Counts a parameter's step and computes its coefficients, unless it has no gradient or the step is
// skipped. `record` is null if the gradients are taken as they are.
TF_INLINE void prepare(const OptimSegment& segment, const GroupOptions& group,
                       const StepRecord* record, bool has_gradient, Coefficients& out) {
  out.is_stepped = has_gradient && !(record != nullptr && record->skip);
  if (!out.is_stepped) return;
  History history{0, segment.started};
  uint32_t seed = 0;
  if (segment.steps != nullptr) {
    const bool is_rounded =
        segment.dtype == DType::kBFloat16 || segment.format != MomentFormat::kWide;
    seed = count_step(*segment.steps, is_rounded);
    history.steps = int64_t(lesser(*segment.steps, 0x1p62f));
  }
  const uint32_t key = noise_key(seed, segment.salt, kMaxAverages);  // no average has this key
  const uint32_t phase = seed * MomentNoise::kPerStep + mix(segment.salt);
  const double factor = (group.maximize ? -1 : 1) * (record != nullptr ? record->factor : 1);
  const auto prepare_in = [&](auto wide) {
    using Wide = decltype(wide);
    Rules::with<Wide>(segment.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      static_assert(sizeof(PreparedRule<Rule, Wide>) <= sizeof out.bytes);
      const Rule rule(group.read<typename Rule::Hyper>(), history);
      new (out.bytes) PreparedRule<Rule, Wide>{rule, Wide(factor), key, phase};
    });
  };
  segment.dtype == DType::kFloat64 ? prepare_in(double{}) : prepare_in(float{});
}

// Loads an element, applies the rule to its wide values, and stores it. P is the type of the
// model's weights and gradients.
template <class P, class Rule, class Format>
struct ElementStep {
  using Wide = decltype(widen(P{}));
  using Weight = std::conditional_t<kScratchOf<Rule> == Scratch::kWeights, Wide, P>;
  using Gradient = std::conditional_t<kScratchOf<Rule> == Scratch::kGradients, Wide, P>;
  using Stored = typename Format::Stored;
  static constexpr int kArrays = Format::kArrays;

  PreparedRule<Rule, Wide> prepared;

  TF_INLINE explicit ElementStep(const Coefficients& coefficients)
      : prepared(*reinterpret_cast<const PreparedRule<Rule, Wide>*>(coefficients.bytes)) {}

  // Steps `count` elements, of which the first is number `index` of its parameter. Arrays that the
  // format does not have are not touched.
  TF_INLINE void operator()(Weight* __restrict weights, const Gradient* __restrict gradients,
                            Stored* __restrict first, Stored* __restrict second, int64_t index,
                            int32_t count) const {
    const uint32_t counter = prepared.key + uint32_t(index);
    const uint32_t phase = prepared.phase + uint32_t(index) * MomentNoise::kPerElement;
    // With counters that the loop advances, gcc would fill their first vectors lane by lane.
    for (int32_t i = 0; i < count; ++i) {
      Wide moments[kMaxMoments];
      Format::load(first, second, i, moments);
      const Wide gradient = widen(gradients[i]) * prepared.gradient_factor;
      const Wide weight = prepared.rule(widen(weights[i]), gradient, moments);
      const uint32_t noise = mix(counter + i);  // one half for the weight, and one for a moment
      Format::store(first, second, i, moments,
                    {noise & 0xffff, phase + i * MomentNoise::kPerElement});
      if constexpr (std::is_same_v<Weight, BFloat16>) {
        weights[i] = truncate_with(weight, noise >> 16);
      } else {
        weights[i] = narrow<Weight>(weight);
      }
    }
  }
};

// Calls `f` with a TypeTag of the ElementStep for this segment.
template <class F>
void with_element_step(const OptimSegment& segment, F&& f) {
  // Scratch memory is never the narrower of the two, and DType lists the narrow ones last.
  with_float_type(greater(segment.dtype, segment.gradient_dtype), [&](auto p) {
    using P = decltype(p);
    using Wide = decltype(widen(p));
    Rules::with<Wide>(segment.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      const auto with_format = [&](auto format) {
        f(TypeTag<ElementStep<P, Rule, decltype(format)>>{});
      };
      constexpr int kNarrowMoments = std::is_same_v<Wide, float> ? Rule::kMoments : 0;
      if constexpr (kNarrowMoments == 2) {
        if (segment.format == MomentFormat::kPacked) return with_format(PackedMoments{});
      }
      if constexpr (kNarrowMoments > 0) {
        if (segment.format == MomentFormat::kBFloat16) {
          return with_format(BFloat16Moments<kNarrowMoments>{});
        }
      }
      with_format(WideMoments<Wide, Rule::kMoments>{});
    });
  });
}

}  // namespace torchfast
