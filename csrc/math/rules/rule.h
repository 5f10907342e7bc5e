// The interface of an update rule. A rule is independent of memory, dtypes, clipping and the EMA.
//
// It is a struct template over the type T of its arithmetic, float or double, and has:
//   kName                    the name by which a parameter group chooses it;
//   kMoments                 how many numbers it keeps for each weight, at most kMaxMoments;
//   kScratch                 optional, for half of a step: see Scratch;
//   TF_HYPERPARAMETERS(...)  the names of what it reads from its class in ops/optim/rules;
//   Rule(hyper, history)     which computes its coefficients in double, once for each parameter;
//   operator()(weight, gradient, moments, math), which updates the moments and returns the new
//                            weight. `math` is ExactMath or ApproximateMath;
//   has_options(), clear_options()   optional: see kHasOptions.
#pragma once

#include <cmath>

#include "core/dtype.h"

// Declares `Hyper`, with a double for each name. A flag is 0 or 1.
#define TF_HYPERPARAMETERS(...) \
  struct Hyper {                \
    double __VA_ARGS__;         \
  };                            \
  static constexpr char kHyperNames[] = #__VA_ARGS__

namespace torchfast {

constexpr int kMaxMoments = 2;
constexpr int kMaxHyperparameters = 8;

// Which operand of a rule is scratch memory, in the type of the arithmetic. Otherwise the
// gradients have the weights' dtype, or that of the arithmetic.
enum class Scratch { kNone, kWeights, kGradients };

template <class Rule, class = void>
constexpr Scratch kScratchOf = Scratch::kNone;
template <class Rule>
constexpr Scratch kScratchOf<Rule, std::void_t<decltype(Rule::kScratch)>> = Rule::kScratch;

// A rule may have options that cost every element and are usually off. The CPU then has a second
// loop, in which `clear_options` has set them to constants, so that the compiler leaves them out.
template <class Rule, class = void>
constexpr bool kHasOptions = false;
template <class Rule>
constexpr bool kHasOptions<Rule, std::void_t<decltype(&Rule::clear_options)>> = true;

// A parameter's step count, and whether it has had a gradient before.
struct History {
  int64_t steps;   // including this one; 0 if the parameter's steps are not counted
  float* started;  // points to 0 until the rule sets it, at the first gradient; or null
};

// Weight decay as a part of the gradient. A decay of 0 is not multiplied out, since an infinite
// weight would turn into NaN.
template <class T>
TF_INLINE T with_coupled_decay(T gradient, T weight, T decay) {
  return decay != 0 ? gradient + decay * weight : gradient;
}

// Cautious weight decay (Chen et al., 2025) spares a weight that the step moves away from 0.
template <class T>
TF_INLINE bool is_spared_from_decay(bool is_cautious, T weight, T direction) {
  return is_cautious & (weight * direction < 0);
}

// Uses repeated squaring, which unlike `pow` gives the same bits on every device.
TF_INLINE double integer_power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

}  // namespace torchfast
