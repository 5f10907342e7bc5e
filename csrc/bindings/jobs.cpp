#include "bindings/jobs.h"

#include <algorithm>

namespace torchfast {

std::optional<EmaSegment> ema_segment(const Gate& gate, Place place, const py::tuple& track,
                                      int averages) {
  const auto source = gate.admit(track[0], place);
  const py::tuple targets = track[1];
  if (!source || !source->is_dense() || averages > kMaxAverages) return {};

  EmaSegment segment{};
  segment.source = source->data;
  segment.copy = track[2].cast<bool>();
  segment.salt = track[3].cast<uint32_t>();
  const bool bytes = !is_float(source->dtype);
  if (bytes && !segment.copy) return {};
  segment.size = bytes ? source->extent() : source->numel();
  segment.source_type = bytes ? DType::kOther : source->dtype;

  for (int k = 0; k < averages; ++k) {
    const auto average = gate.admit(targets[k], place);
    if (!average || !average->has_layout_of(*source)) return {};
    if (bytes ? average->format != source->format : !is_float(average->dtype)) return {};
    const DType type = bytes ? DType::kOther : average->dtype;
    if (k > 0 && type != segment.average_type) return {};
    segment.average_type = type;
    segment.averages[k] = average->data;
  }
  return segment;
}

EmaStep ema_step(const std::vector<double>& weights, double noise) {
  EmaStep step{noise, {}};
  std::copy_n(weights.begin(), std::min<size_t>(weights.size(), kMaxAverages), step.weights);
  return step;
}

const EmaStep* ema_step_in(const Gate& gate, Place place, py::handle tensor) {
  const auto view = gate.admit(tensor, place);
  if (!view || view->dtype != DType::kFloat64 || !view->is_dense() ||
      view->extent() != sizeof(EmaStep)) {
    throw py::value_error("the step must be a float64 tensor on the plan's device");
  }
  return reinterpret_cast<const EmaStep*>(view->data);
}

std::optional<FoldJob> fold_job(const Gate& gate, Place place, const py::tuple& fold) {
  const auto weight = gate.admit(fold[0], place);
  if (!weight || !is_float(weight->dtype) || !weight->is_dense()) return {};
  if (weight->ndim < 2 || weight->numel() == 0) return {};

  FoldJob job{};
  job.weight = weight->data;
  job.dtype = weight->dtype;
  job.numel = weight->numel();
  job.eps = fold[6].cast<double>();
  const auto transposed_groups = fold[7].cast<int64_t>();
  const int axis = transposed_groups > 0 ? 1 : 0;
  job.groups = std::max<int64_t>(transposed_groups, 1);
  if (weight->shape[0] % job.groups != 0) return {};
  job.width = weight->shape[axis];
  job.channel_stride = job.width > 1 ? weight->strides[axis] : job.numel;
  job.group_stride =
      job.groups > 1 ? weight->strides[0] * (weight->shape[0] / job.groups) : job.numel;

  size_t field = 1;
  for (ChannelValues* values : {&job.bias, &job.mean, &job.var, &job.gamma, &job.beta}) {
    const py::object tensor = fold[field++];
    if (tensor.is_none() && (values == &job.gamma || values == &job.beta)) continue;
    const auto view = gate.admit(tensor, place);
    if (!view || !is_float(view->dtype)) return {};
    if (view->ndim != 1 || view->shape[0] != job.channels()) return {};
    *values = {view->data, view->strides[0], view->dtype};
  }
  if (job.bias.stride == 0 && job.channels() > 1) return {};
  return job;
}

std::optional<RnnJob> rnn_job(const Gate& gate, Place place, const py::tuple& cell,
                              const py::list& operands, const py::list& results) {
  RnnJob job{};
  job.cell = {cell[0].cast<int64_t>(), cell[1].cast<int64_t>(), cell[2].cast<int64_t>()};

  size_t field = 0;
  for (IntMatrix& matrix : job.operands) {
    const auto view = gate.admit(operands[field], place);
    if (!view || view->dtype != DType::kInt64 || view->ndim != 2) return {};
    if (field++ > 0 && (view->shape[0] != job.rows || view->shape[1] != job.columns)) return {};
    job.rows = view->shape[0];
    job.columns = view->shape[1];
    matrix = {reinterpret_cast<int64_t*>(view->data), view->strides[0], view->strides[1]};
  }

  field = 0;
  for (int64_t** result : {&job.macs, &job.elementwise}) {
    const auto integers = dense_integers(gate, place, results[field++]);
    if (!integers || integers->size != job.rows * job.columns) return {};
    *result = integers->data;
  }
  return job;
}

std::optional<Integers> dense_integers(const Gate& gate, Place place, py::handle tensor) {
  const auto view = gate.admit(tensor, place);
  if (!view || view->dtype != DType::kInt64 || !view->is_dense()) return {};
  return Integers{reinterpret_cast<int64_t*>(view->data), view->numel()};
}

}  // namespace torchfast
