// One step of an optimizer, whatever its rule. The reference implementation is in record.py and
// walk.py of ops/optim.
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
  MomentFormat format;   // only kFull for float64 weights; kPacked only for a rule of two moments
  DType gradient_dtype;  // differs from `dtype` only if one of the two is float32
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
template <class Rule, class Compute>
struct PreparedRule {
  Rule rule;
  Compute gradient_factor;
  uint32_t key;  // of the weights' rounding noise
  uint32_t phases[kMaxMoments];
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
  const bool has_rounded_moments = segment.format != MomentFormat::kFull;
  uint32_t seed = 0, phases[kMaxMoments] = {};
  if (segment.steps != nullptr) {
    seed = count_step(*segment.steps, has_rounded_moments || itemsize_of(segment.dtype) == 2);
    history.steps = int64_t(lesser(*segment.steps, 0x1p62f));
  }
  const uint32_t key = noise_key(seed, segment.salt, kMaxAverages);  // no average has this key
  for (int k = 0; has_rounded_moments && k < kMaxMoments; ++k) {
    phases[k] = moment_phase(seed, noise_key(0, segment.salt, kMaxAverages + 1 + k));
  }
  const double factor = (group.maximize ? -1 : 1) * (record != nullptr ? record->factor : 1);
  const auto prepare_in = [&](auto compute) {
    using Compute = decltype(compute);
    Rules::with<Compute>(segment.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      static_assert(sizeof(PreparedRule<Rule, Compute>) <= sizeof out.bytes);
      const Rule rule(group.read<typename Rule::Hyper>(), history);
      new (out.bytes)
          PreparedRule<Rule, Compute>{rule, Compute(factor), key, {phases[0], phases[1]}};
    });
  };
  segment.dtype == DType::kFloat64 ? prepare_in(double{}) : prepare_in(float{});
}

// The rounding noise of consecutive elements within one group of kNoiseGroup.
struct ElementNoise {
  LinearNoise weights, moments[kMaxMoments];
};

// Loads an element, applies the rule to its values in the compute dtype, and stores it.
template <class W, class G, class R, class F>
struct ElementStep : PreparedRule<R, decltype(upcast(W{}))> {
  using Weight = W;
  using Gradient = G;
  using Rule = R;
  using Format = F;
  using Compute = decltype(upcast(W{}));
  using Stored = typename Format::Stored;
  using Prepared = PreparedRule<Rule, Compute>;
  static constexpr int kArrays = Format::kArrays;

  TF_INLINE explicit ElementStep(const Coefficients& coefficients)
      : Prepared(*reinterpret_cast<const Prepared*>(coefficients.bytes)) {}

  TF_INLINE ElementStep without_options() const {
    ElementStep step = *this;
    step.rule.clear_options();
    return step;
  }

  TF_INLINE ElementNoise noise_from(uint32_t index) const {
    return {weight_noise(this->key, index),
            {moment_noise(this->phases[0], index), moment_noise(this->phases[1], index)}};
  }

  // Loads an element's moments with `Coding`, which is Format or its `Usual`, and updates them.
  // Returns the new weight.
  template <class Coding>
  TF_INLINE Compute apply(Weight weight, Gradient gradient, const Stored* stored, Compute* moments,
                          RangeCheck& range) const {
    constexpr bool kIsLimited = !std::is_same_v<Coding, Format>;
    Coding::load(stored, moments);
    if constexpr (kIsLimited) range.add(moments[1]);
    const Compute scaled = upcast(gradient) * this->gradient_factor;
    const Compute result = this->rule(upcast(weight), scaled, moments, typename Format::Math{});
    if constexpr (kIsLimited) range.add(moments[1]);
    Coding::finish(moments);
    return result;
  }

  // Rounds the results of `apply` with the noise of element `i`, and returns the weight.
  template <class Coding>
  static TF_INLINE Weight round(Compute weight, const Compute* moments, Stored* stored,
                                const ElementNoise& noise, int32_t i) {
    const uint32_t of_moments[] = {noise.moments[0][i], noise.moments[1][i]};
    Coding::store(stored, moments, of_moments);
    return round_stochastically<Weight>(weight, noise.weights[i]);
  }

  // Steps `count` elements of one group of kNoiseGroup, of which the first is number `index` of its
  // parameter. Arrays that the format does not have are not touched.
  //
  // Returns false if `Coding` does not cover the values. What was written is then meaningless.
  template <class Coding = Format>
  TF_INLINE bool run(Weight* __restrict weights, const Gradient* __restrict gradients,
                     Stored* __restrict first, Stored* __restrict second, uint32_t index,
                     int32_t count) const {
    const ElementNoise noise = noise_from(index);
    RangeCheck range;
    for (int32_t i = 0; i < count; ++i) {
      Stored stored[kMaxMoments];
      Compute moments[kMaxMoments];
      if constexpr (kArrays >= 1) stored[0] = first[i];
      if constexpr (kArrays >= 2) stored[1] = second[i];
      const Compute weight = apply<Coding>(weights[i], gradients[i], stored, moments, range);
      weights[i] = round<Coding>(weight, moments, stored, noise, i);
      if constexpr (kArrays >= 1) first[i] = stored[0];
      if constexpr (kArrays >= 2) second[i] = stored[1];
    }
    return range.is_usual();
  }
};

// Calls `f` with a TypeTag of the ElementStep for these types and a format of the moments.
template <class Weight, class Gradient, class Rule, class F>
void with_format(MomentFormat format, F&& f) {
  using Compute = decltype(upcast(Weight{}));
  const auto call = [&](auto each) {
    f(TypeTag<ElementStep<Weight, Gradient, Rule, decltype(each)>>{});
  };
  constexpr int kRoundedMoments = std::is_same_v<Compute, float> ? Rule::kMoments : 0;
  if constexpr (kRoundedMoments == 2) {
    if (format == MomentFormat::kPacked) return call(PackedMoments<>{});
  }
  if constexpr (kRoundedMoments > 0) {
    if (format == MomentFormat::kBFloat16) return call(BFloat16Moments<kRoundedMoments>{});
  }
  call(FullMoments<Compute, Rule::kMoments>{});
}

// Calls `f` with a TypeTag of the ElementStep for this segment.
template <class F>
void with_element_step(const OptimSegment& segment, F&& f) {
  // P is the lower-precision of the two dtypes, which DType lists later.
  with_float_type(greater(segment.dtype, segment.gradient_dtype), [&](auto p) {
    using P = decltype(p);
    using Compute = decltype(upcast(p));
    Rules::with<Compute>(segment.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      if constexpr (kScratchOf<Rule> == Scratch::kWeights) {
        with_format<Compute, P, Rule>(segment.format, f);
      } else if (kScratchOf<Rule> == Scratch::kGradients ||
                 segment.gradient_dtype != segment.dtype) {
        with_format<P, Compute, Rule>(segment.format, f);
      } else if constexpr (kScratchOf<Rule> == Scratch::kNone) {
        with_format<P, P, Rule>(segment.format, f);
      }
    });
  });
}

}  // namespace torchfast
