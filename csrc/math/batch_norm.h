// A BatchNorm and its activation, forward and backward. The reference is ops/batch_norm.py.
//
// With n values in a channel, c = x - mean, u = c * scale + beta and g = grad * activation'(u):
//   out = activation(u),   dbeta = sum(g),   dgamma = invstd * sum(g c),
//   dx = scale * (g - sum(g) / n - c * invstd^2 * sum(g c) / n).
// With running statistics, the two sums in dx are left out.
#pragma once

#include "math/activation.h"
#include "math/channel_values.h"

namespace torchfast {

// The forward is the first two passes, and the backward the last two. Each reads the tensor once.
enum class NormPass { kStatistics, kApply, kGradientSums, kInputGradient };

template <NormPass kPass>
constexpr bool kSums = kPass == NormPass::kStatistics || kPass == NormPass::kGradientSums;
template <NormPass kPass>
constexpr bool kReadsGradient = kPass >= NormPass::kGradientSums;

// One channel's values during a pass. `first` and `second` are the sums that the pass adds to, or
// in kInputGradient the two terms computed from those sums.
template <class W>
struct NormChannel {
  W mean, scale, beta, first, second;

  TF_INLINE W normalised(W x) const { return (x - mean) * scale + beta; }
};

// Applies a pass to one element. `power` is the activation's. The passes that sum return g.
template <NormPass kPass, class Act, class W>
TF_INLINE W normalise(const Act& activation, NormChannel<W>& channel, W x, W gradient, W power) {
  const W centred = x - channel.mean, u = channel.normalised(x);
  if constexpr (kPass == NormPass::kApply) return activation.value(u, power);
  const W g = kPass == NormPass::kStatistics ? centred : gradient * activation.derivative(u, power);
  if constexpr (kPass == NormPass::kInputGradient) {
    return channel.scale * (g - channel.first - centred * channel.second);
  }
  channel.first += g;
  channel.second += g * centred;
  return g;
}

// The tensors are dense, and lie in memory as [outer][channels][inner].
struct NormJob {
  enum Row { kMean, kInvstd, kScale, kBeta, kRows };

  DType dtype;
  int64_t outer, channels, inner;
  Activation activation;
  bool uses_batch_statistics;
  const void *x, *gradient;
  void* out;           // the activated values, or the input's gradient
  void* coefficients;  // [kRows][channels], in the dtype of the arithmetic
  ChannelValues gamma, beta, running_mean, running_var;  // backward: gamma, beta get gradients
  double momentum, eps;

  TF_INLINE int64_t count() const { return outer * inner; }

  template <class W>
  TF_INLINE W& coefficient(Row row, int64_t channel) const {
    return static_cast<W*>(coefficients)[row * channels + channel];
  }

  // The statistics are summed around this value, so that a large mean costs no precision. It is the
  // median of three elements, since one alone may be far from the rest.
  TF_INLINE double origin(int64_t channel) const {
    const ChannelValues values{const_cast<void*>(x), 1, dtype};
    const auto sample = [&](int64_t eighths) {
      return values.get((outer * eighths / 8 * channels + channel) * inner +
                        inner * (8 - eighths) / 9);
    };
    const double a = sample(1), b = sample(3), c = sample(6);
    return greater(lesser(a, b), lesser(greater(a, b), c));
  }

  // `terms` is what `finish_backward` wrote, or null with running statistics.
  template <NormPass kPass, class W>
  TF_INLINE NormChannel<W> begin(int64_t c, const W* terms) const {
    if constexpr (kPass == NormPass::kStatistics) return {W(origin(c)), 0, 0, 0, 0};
    const bool has_terms = kPass == NormPass::kInputGradient && terms != nullptr;
    return {coefficient<W>(kMean, c), coefficient<W>(kScale, c), coefficient<W>(kBeta, c),
            has_terms ? terms[2 * c] : 0, has_terms ? terms[2 * c + 1] : 0};
  }

  // Writes a channel's coefficients, from its sums or else from its running statistics.
  template <class W>
  TF_INLINE void finish_forward(int64_t c, double first, double second) const {
    double mean = running_mean.get(c), var = running_var.get(c, 1);
    if (uses_batch_statistics) {
      const double n = double(count()), offset = first / n, old_mean = mean, old_var = var;
      mean = origin(c) + offset;
      var = greater(second / n - offset * offset, 0.0);
      running_mean.set(c, (1 - momentum) * old_mean + momentum * mean);
      running_var.set(c, (1 - momentum) * old_var + momentum * var * n / (n - 1));
    }
    const double invstd = 1 / sqrt(var + eps);
    coefficient<W>(kMean, c) = W(mean);
    coefficient<W>(kInvstd, c) = W(invstd);
    coefficient<W>(kScale, c) = W(gamma.get(c, 1) * invstd);
    coefficient<W>(kBeta, c) = W(beta.get(c));
  }

  template <class W>
  TF_INLINE void finish_backward(int64_t c, double first, double second, W* terms) const {
    const double invstd = coefficient<W>(kInvstd, c), n = double(count());
    beta.set(c, first);
    gamma.set(c, second * invstd);
    terms[2 * c] = W(first / n);
    terms[2 * c + 1] = W(second * invstd * invstd / n);
  }

  bool needs_gradient_sums() const {
    return uses_batch_statistics || gamma.data != nullptr || beta.data != nullptr;
  }
};

enum class NormCall { kForward, kApply, kBackward };

}  // namespace torchfast
