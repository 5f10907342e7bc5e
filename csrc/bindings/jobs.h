// Converts Python's descriptions of work into the kernels' structs. A function returns an empty
// optional for work that must use the pure-torch fallback.
#pragma once

#include "bindings/validator.h"
#include "math/batch_norm.h"
#include "math/fold.h"
#include "math/rnn.h"
#include "math/schedule.h"

// An attribute's name as a Python string, which is made once and never freed.
#define TF_NAME(text)                                                \
  ([] {                                                              \
    static const py::handle name = PyUnicode_InternFromString(text); \
    return name;                                                     \
  }())

namespace torchfast {

// `track` is an ops.ema.blend.Track, and `fold` an ops.fold.Fold.
std::optional<EmaSegment> ema_segment(const Validator& validator, Place place,
                                      Place place_of_averages, const py::tuple& track,
                                      int averages);
std::optional<FoldJob> fold_job(const Validator& validator, Place place, const py::tuple& fold);

// The pairs of two lists that the kernels take, with the positions of the others in `rest`.
// A pair that is given twice counts once. If pairs overlap in another way, none is taken.
std::vector<EmaSegment> ema_pairs(const Validator& validator, Place place, const py::list& averages,
                                  const py::list& sources, std::vector<size_t>& rest);

// `step` is an ops.ema.blend.EmaStep, and `clock` an ops.ema.progress.Clock.
EmaStepSource ema_step(const Validator& validator, Place place, const py::tuple& step);
EmaClock ema_clock(const py::tuple& clock);
// These two throw unless `tensor` is a float64 tensor of the right size.
char* record_in(const Validator& validator, Place place, py::handle tensor, size_t bytes);
EmaProgress* ema_progress(const Validator& validator, Place place, py::handle tensor);
// Null for None. Throws unless `tensor` is one float32.
const float* optional_float(const Validator& validator, Place place, py::handle tensor);

// `cell` is an ops.rnn.Cell; `operands` and `results` are int64 matrices in RnnJob's order.
std::optional<RnnJob> rnn_job(const Validator& validator, Place place, const py::tuple& cell,
                              const py::list& operands, const py::list& results);

// `tensors` is x, the gradient, out, the coefficients, gamma, beta and the two running statistics.
// Each but x and the coefficients may be None. `activation` is an ops.batch_norm.Activation.
std::optional<NormJob> norm_job(const Validator& validator, Place place, const py::tuple& tensors,
                                const py::tuple& activation);

struct Integers {
  int64_t* data;
  int64_t size;
};
std::optional<Integers> dense_integers(const Validator& validator, Place place, py::handle tensor);

}  // namespace torchfast
