// Counts an EMA's updates and evaluates its schedules on the device, so that the host need not
// know whether a step was skipped. The reference implementation is ops/ema/progress.py.
#pragma once

#include "math/ema.h"

namespace torchfast {

// A built-in schedule of ema/schedules.py, with its operations in the same order.
struct Schedule {
  enum Kind : int32_t { kConstant, kExponential, kRational, kWarmup, kEqual, kPower };

  Kind kind;
  double decay, scale, power;

  TF_INLINE double operator()(double n) const {
    switch (kind) {
      case kExponential:
        return decay * (1 - pow(2.718281828459045, -n / scale));
      case kRational:
        return lesser((1 + n) / (10 + n), decay);
      case kWarmup:
        return lesser(1 - pow(1 + n / scale, -power), decay);
      case kEqual:
        return 1 - 1 / n;
      case kPower:
        return pow(1 - 1 / n, power);
      default:
        return decay;
    }
  }
};

// The layout of the `progress` tensor. The two counts are offsets from those that the host holds.
struct EmaProgress {
  EmaStep step;
  double updates, skipped;
  double nonfinite;  // set by a scan of the weights, and cleared by `advance`
  double bad_decay;  // set in Python, if a user's schedule has left the range from 0 to 1
};

// At which updates the averages move, and with which decays: see Timing in ema/timing.py.
struct EmaClock {
  int64_t host_updates, start, every;
  bool stochastic;
  int32_t averages;
  Schedule schedules[kMaxAverages];

  TF_INLINE int64_t next_update(const EmaProgress& progress) const {
    return host_updates + int64_t(progress.updates) + 1;
  }

  TF_INLINE bool moves_next(const EmaProgress& progress) const {
    const int64_t n = next_update(progress) - start;
    return n <= 0 || n % every == 0;
  }

  // Counts an update, and writes the step for it. `skip`, if not null, is the optimizer's flag.
  TF_INLINE void advance(EmaProgress& progress, const float* skip) const {
    const bool nonfinite = progress.nonfinite != 0, moves = moves_next(progress);
    progress.nonfinite = progress.step.active = 0;
    if (skip != nullptr && *skip != 0) return;
    if (moves && nonfinite) {
      progress.skipped += 1;
      return;
    }
    const int64_t update = next_update(progress), n = update - start;
    progress.updates += 1;
    if (!moves) return;
    progress.step.active = 1;
    progress.step.noise = stochastic ? double(update) : -1;
    for (int k = 0; k < averages; ++k) {
      double decay = n > 0;
      for (int64_t i = n - every + 1; n > 0 && i <= n; ++i) decay *= schedules[k](double(i));
      progress.step.weights[k] = 1 - decay;
    }
  }
};

}  // namespace torchfast
