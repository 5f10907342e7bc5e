// Stochastic gradient descent, without and with momentum.
#pragma once

#include "math/rules/rule.h"

namespace torchfast {

template <class T>
struct Sgd {
  static constexpr char kName[] = "sgd";
  static constexpr int kMoments = 0;
  TF_HYPERPARAMETERS(lr, weight_decay);

  T lr, decay;

  TF_INLINE Sgd(const Hyper& h, History) : lr(h.lr), decay(h.weight_decay) {}

  template <class Math>
  TF_INLINE T operator()(T weight, T gradient, T*, Math) const {
    return weight - lr * with_coupled_decay(gradient, weight, decay);
  }
};

template <class T>
struct MomentumSgd {
  static constexpr char kName[] = "momentum_sgd";
  static constexpr int kMoments = 1;
  TF_HYPERPARAMETERS(lr, weight_decay, momentum, dampening, nesterov);

  T lr, decay, momentum, share_of_gradient;
  bool nesterov;

  TF_INLINE MomentumSgd(const Hyper& h, History history)
      : lr(h.lr),
        decay(h.weight_decay),
        momentum(h.momentum),
        share_of_gradient(1 - h.dampening),
        nesterov(h.nesterov) {
    if (h.momentum != 0 && history.started != nullptr && *history.started == 0) {
      share_of_gradient = 1;  // the first gradient is not dampened
      *history.started = 1;
    }
  }

  // A momentum that is a tensor may be 0. As in torch, the buffer is then unchanged.
  template <class Math>
  TF_INLINE T operator()(T weight, T gradient, T* moments, Math) const {
    gradient = with_coupled_decay(gradient, weight, decay);
    const T buffer = momentum * moments[0] + share_of_gradient * gradient;
    const T direction = nesterov ? gradient + momentum * buffer : buffer;
    moments[0] = momentum != 0 ? buffer : moments[0];
    return weight - lr * (momentum != 0 ? direction : gradient);
  }
};

}  // namespace torchfast
