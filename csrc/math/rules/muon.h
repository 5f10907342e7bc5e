// The two elementwise halves of Muon. Between them, torch orthogonalises each matrix in scratch
// memory: see ops/optim/muon.
#pragma once

#include "math/rules/rule.h"

namespace torchfast {

// Updates the momentum. Its "weights" are the scratch memory, which receives the direction.
template <class T>
struct Muon {
  static constexpr char kName[] = "muon";
  static constexpr int kMoments = 1;
  static constexpr Scratch kScratch = Scratch::kWeights;
  TF_HYPERPARAMETERS(momentum, nesterov);

  T momentum, one_minus_momentum;
  bool nesterov;

  TF_INLINE Muon(const Hyper& h, History)
      : momentum(h.momentum), one_minus_momentum(1 - h.momentum), nesterov(h.nesterov) {}

  template <class Math>
  TF_INLINE T operator()(T, T gradient, T* moments, Math) const {
    const T fresh = one_minus_momentum * gradient;
    moments[0] = momentum * moments[0] + fresh;
    return nesterov ? momentum * moments[0] + fresh : moments[0];
  }
};

// Decays and moves the weights. Its "gradients" are the orthogonalised direction.
template <class T>
struct MuonUpdate {
  static constexpr char kName[] = "muon_update";
  static constexpr int kMoments = 0;
  static constexpr Scratch kScratch = Scratch::kGradients;
  TF_HYPERPARAMETERS(lr, weight_decay, cautious_weight_decay);

  T lr, kept_share;
  bool is_cautious;

  TF_INLINE MuonUpdate(const Hyper& h, History)
      : lr(h.lr), kept_share(1 - h.lr * h.weight_decay), is_cautious(h.cautious_weight_decay) {}

  template <class Math>
  TF_INLINE T operator()(T weight, T direction, T*, Math) const {
    const bool spared = is_spared_from_decay(is_cautious, weight, direction);
    return (spared ? weight : kept_share * weight) - lr * direction;
  }
};

}  // namespace torchfast
