// Adam, and with a decoupled weight decay AdamW.
#pragma once

#include "math/rules/rule.h"

namespace torchfast {

template <class T>
struct Adam {
  static constexpr char kName[] = "adam";
  static constexpr int kMoments = 2;
  TF_HYPERPARAMETERS(lr, weight_decay, beta1, beta2, eps, decoupled_weight_decay,
                     cautious_weight_decay);

  T coupled_decay, kept_share, step_size, second_correction, eps;
  T beta1, one_minus_beta1, beta2, one_minus_beta2;
  bool is_cautious;

  TF_INLINE Adam(const Hyper& h, History history)
      : coupled_decay(h.decoupled_weight_decay ? 0 : h.weight_decay),
        kept_share(h.decoupled_weight_decay ? 1 - h.lr * h.weight_decay : 1),
        step_size(h.lr / (1 - integer_power(h.beta1, history.steps))),
        second_correction(1 / sqrt(1 - integer_power(h.beta2, history.steps))),
        eps(h.eps),
        beta1(h.beta1),
        one_minus_beta1(1 - h.beta1),
        beta2(h.beta2),
        one_minus_beta2(1 - h.beta2),
        is_cautious(h.cautious_weight_decay) {}

  TF_INLINE bool has_options() const { return is_cautious || coupled_decay != 0; }
  TF_INLINE void clear_options() { is_cautious = false, coupled_decay = 0; }

  template <class Math>
  TF_INLINE T operator()(T weight, T gradient, T* moments, Math math) const {
    T &first = moments[0], &second = moments[1];
    gradient = with_coupled_decay(gradient, weight, coupled_decay);
    first = math.multiply_add(beta1, first, one_minus_beta1 * gradient);
    second = math.multiply_add(beta2, second, one_minus_beta2 * gradient * gradient);
    const T divisor = math.multiply_add(math.root(second), second_correction, eps);
    const T direction = math.quotient(first, divisor);
    const bool spared = is_spared_from_decay(is_cautious, weight, direction);
    return math.multiply_add(-step_size, direction, spared ? weight : kept_share * weight);
  }
};

}  // namespace torchfast
