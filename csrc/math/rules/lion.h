// Lion (Chen et al., 2023), which steps by the sign of a blend of the momentum and the gradient.
#pragma once

#include "math/rules/rule.h"

namespace torchfast {

template <class T>
struct Lion {
  static constexpr char kName[] = "lion";
  static constexpr int kMoments = 1;
  TF_HYPERPARAMETERS(lr, weight_decay, beta1, beta2, cautious_weight_decay);

  T lr, kept_share, one_minus_beta1, one_minus_beta2;
  bool is_cautious;

  TF_INLINE Lion(const Hyper& h, History)
      : lr(h.lr),
        kept_share(1 - h.lr * h.weight_decay),
        one_minus_beta1(1 - h.beta1),
        one_minus_beta2(1 - h.beta2),
        is_cautious(h.cautious_weight_decay) {}

  template <class Math>
  TF_INLINE T operator()(T weight, T gradient, T* moments, Math) const {
    const T difference = gradient - moments[0];
    const T blend = moments[0] + one_minus_beta1 * difference;
    moments[0] += one_minus_beta2 * difference;
    const bool spared = is_spared_from_decay(is_cautious, weight, blend);
    return (spared ? weight : kept_share * weight) - (blend > 0 ? lr : blend < 0 ? -lr : 0);
  }
};

}  // namespace torchfast
