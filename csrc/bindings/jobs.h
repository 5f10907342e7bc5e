// Turns Python's descriptions of work into the kernels' structs. Each function returns nothing
// for work that must take the torch path.
#pragma once

#include "bindings/gate.h"
#include "math/ema.h"
#include "math/fold.h"
#include "math/rnn.h"

namespace torchfast {

// `track` is an ops.ema.Track, and `fold` an ops.fold.Fold.
std::optional<EmaSegment> ema_segment(const Gate& gate, Place place, const py::tuple& track,
                                      int averages);
EmaStep ema_step(const std::vector<double>& weights, double noise);
// Throws unless `tensor` holds an EmaStep in float64.
const EmaStep* ema_step_in(const Gate& gate, Place place, py::handle tensor);
std::optional<FoldJob> fold_job(const Gate& gate, Place place, const py::tuple& fold);

// `cell` is an ops.rnn.Cell; `operands` and `results` are int64 matrices in RnnJob's order.
std::optional<RnnJob> rnn_job(const Gate& gate, Place place, const py::tuple& cell,
                              const py::list& operands, const py::list& results);

struct Integers {
  int64_t* data;
  int64_t size;
};
std::optional<Integers> dense_integers(const Gate& gate, Place place, py::handle tensor);

}  // namespace torchfast
