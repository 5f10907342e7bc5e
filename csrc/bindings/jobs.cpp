#include "bindings/jobs.h"

#include <algorithm>
#include <numeric>

#include "core/spans.h"

namespace torchfast {

std::optional<EmaSegment> ema_segment(const Validator& validator, Place place,
                                      Place place_of_averages, const py::tuple& track,
                                      int averages) {
  const auto source = validator.validate(track[0], place);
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
    const auto average = validator.validate(targets[k], place_of_averages);
    if (!average || !average->has_layout_of(*source)) return {};
    if (bytes ? average->format != source->format : !is_float(average->dtype)) return {};
    const DType type = bytes ? DType::kOther : average->dtype;
    if (k > 0 && type != segment.average_type) return {};
    segment.average_type = type;
    segment.averages[k] = average->data;
  }
  return segment;
}

namespace {

std::optional<EmaSegment> ema_pair(const Validator& validator, Place place,
                                   py::handle average_tensor, py::handle source_tensor,
                                   size_t position) {
  const auto average = validator.validate(average_tensor, place),
             source = validator.validate(source_tensor, place);
  if (!average || !source || !is_float(average->dtype) || !is_float(source->dtype)) return {};
  if (!source->is_dense() || !average->has_layout_of(*source)) return {};
  return EmaSegment{source->data,  {average->data}, source->numel(),
                    source->dtype, average->dtype,  uint32_t(position),
                    false};
}

Span span_of(const void* data, int64_t size, DType dtype, size_t owner) {
  return {uintptr_t(data), uintptr_t(data) + size * itemsize_of(dtype), owner};
}

// Sets the size of each repeated pair to 0. Returns false if an average overlaps another tensor in
// any other way.
bool drop_repetitions(std::vector<EmaSegment>& pairs) {
  std::vector<Span> spans;
  spans.reserve(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) {
    const EmaSegment& pair = pairs[i];
    if (pair.size > 0) spans.push_back(span_of(pair.averages[0], pair.size, pair.average_type, i));
  }
  const SortedSpans written(std::move(spans));
  const Span* last = nullptr;
  for (const Span& span : written.spans()) {
    EmaSegment& pair = pairs[span.owner];
    const Span read = span_of(pair.source, pair.size, pair.source_type, 0);
    if (written.touches(read.begin, read.end)) return false;
    if (last == nullptr || last->end <= span.begin) {
      last = &span;
      continue;
    }
    const auto identity = [](const EmaSegment& s) {
      return std::tuple(s.source, s.averages[0], s.size, s.source_type, s.average_type);
    };
    if (identity(pair) != identity(pairs[last->owner])) return false;
    pair.size = 0;
  }
  return true;
}

}  // namespace

std::vector<EmaSegment> ema_pairs(const Validator& validator, Place place, const py::list& averages,
                                  const py::list& sources, std::vector<size_t>& rest) {
  const size_t count = averages.size();
  if (sources.size() != count) throw py::value_error("the lists differ in length");
  std::vector<EmaSegment> pairs;
  pairs.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const auto pair = ema_pair(validator, place, PyList_GET_ITEM(averages.ptr(), i),
                               PyList_GET_ITEM(sources.ptr(), i), i);
    pair ? pairs.push_back(*pair) : rest.push_back(i);
  }
  if (drop_repetitions(pairs)) return pairs;
  rest.resize(count);
  std::iota(rest.begin(), rest.end(), 0);
  return {};
}

EmaStepSource ema_step(const Validator& validator, Place place, const py::tuple& step) {
  if (!step[2].is_none()) return {{}, &ema_progress(validator, place, step[2])->step};
  EmaStep known{1, step[1].cast<double>(), {}};
  const py::sequence weights = step[0];
  for (size_t k = 0; k < std::min<size_t>(weights.size(), kMaxAverages); ++k) {
    known.weights[k] = weights[k].cast<double>();
  }
  return {known};
}

EmaClock ema_clock(const py::tuple& fields) {
  EmaClock clock{fields[0].cast<int64_t>(),
                 fields[1].cast<int64_t>(),
                 fields[2].cast<int64_t>(),
                 fields[3].cast<bool>(),
                 0,
                 {}};
  for (const py::handle formula : fields[4]) {
    if (clock.averages == kMaxAverages) throw py::value_error("there are too many schedules");
    const auto [kind, decay, scale, power] =
        formula.cast<std::tuple<int, double, double, double>>();
    clock.schedules[clock.averages++] = {Schedule::Kind(kind), decay, scale, power};
  }
  return clock;
}

char* record_in(const Validator& validator, Place place, py::handle tensor, size_t bytes) {
  const auto view = validator.validate(tensor, place);
  if (!view || view->dtype != DType::kFloat64 || !view->is_dense() ||
      size_t(view->extent()) != bytes) {
    throw py::value_error("expected a float64 record on the table's device");
  }
  return view->data;
}

EmaProgress* ema_progress(const Validator& validator, Place place, py::handle tensor) {
  return reinterpret_cast<EmaProgress*>(record_in(validator, place, tensor, sizeof(EmaProgress)));
}

const float* optional_float(const Validator& validator, Place place, py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  const auto view = validator.validate(tensor, place);
  if (!view || view->dtype != DType::kFloat32 || view->numel() != 1) {
    throw py::value_error("expected one float32 on the table's device");
  }
  return reinterpret_cast<const float*>(view->data);
}

std::optional<FoldJob> fold_job(const Validator& validator, Place place, const py::tuple& fold) {
  const auto weight = validator.validate(fold[0], place);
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
    const auto view = validator.validate(tensor, place);
    if (!view || !is_float(view->dtype)) return {};
    if (view->ndim != 1 || view->shape[0] != job.channels()) return {};
    *values = {view->data, view->strides[0], view->dtype};
  }
  if (job.bias.stride == 0 && job.channels() > 1) return {};
  return job;
}

std::optional<RnnJob> rnn_job(const Validator& validator, Place place, const py::tuple& cell,
                              const py::list& operands, const py::list& results) {
  RnnJob job{};
  job.cell = {cell[0].cast<int64_t>(), cell[1].cast<int64_t>(), cell[2].cast<int64_t>()};

  size_t field = 0;
  for (IntMatrix& matrix : job.operands) {
    const auto view = validator.validate(operands[field], place);
    if (!view || view->dtype != DType::kInt64 || view->ndim != 2) return {};
    if (field++ > 0 && (view->shape[0] != job.rows || view->shape[1] != job.columns)) return {};
    job.rows = view->shape[0];
    job.columns = view->shape[1];
    matrix = {reinterpret_cast<int64_t*>(view->data), view->strides[0], view->strides[1]};
  }

  field = 0;
  for (int64_t** result : {&job.macs, &job.elementwise}) {
    const auto integers = dense_integers(validator, place, results[field++]);
    if (!integers || integers->size != job.rows * job.columns) return {};
    *result = integers->data;
  }
  return job;
}

std::optional<NormJob> norm_job(const Validator& validator, Place place, const py::tuple& tensors,
                                const py::tuple& activation) {
  const auto x = validator.validate(tensors[0], place);
  if (!x || !is_float(x->dtype) || x->ndim < 2 || x->numel() == 0 || !x->is_dense()) return {};
  NormJob job{};
  job.dtype = x->dtype;
  job.x = x->data;
  job.channels = x->shape[1];
  job.inner = job.channels > 1 ? x->strides[1] : 1;
  job.outer = x->numel() / (job.channels * job.inner);
  job.activation = {Activation::Kind(activation[0].cast<int>()), activation[1].cast<double>(),
                    activation[2].cast<double>()};
  void* like_x[2] = {};
  for (size_t i = 0; i < 2; ++i) {
    if (tensors[1 + i].is_none()) continue;
    const auto view = validator.validate(tensors[1 + i], place);
    if (!view || view->dtype != x->dtype || !view->has_layout_of(*x)) return {};
    like_x[i] = view->data;
  }
  job.gradient = like_x[0];
  job.out = like_x[1];

  const auto table = validator.validate(tensors[3], place);
  const DType arithmetic = x->dtype == DType::kFloat64 ? x->dtype : DType::kFloat32;
  const int64_t shape[] = {NormJob::kRows, job.channels}, strides[] = {job.channels, 1};
  if (!table || table->dtype != arithmetic || !table->has_layout(2, shape, strides)) return {};
  job.coefficients = table->data;
  size_t field = 4;
  for (ChannelValues* values : {&job.gamma, &job.beta, &job.running_mean, &job.running_var}) {
    const py::object tensor = tensors[field++];
    if (tensor.is_none()) continue;
    const auto view = validator.validate(tensor, place);
    if (!view || !is_float(view->dtype) || view->ndim != 1 || !view->is_dense()) return {};
    if (view->shape[0] != job.channels) return {};
    *values = {view->data, 1, view->dtype};
  }
  return job;
}

std::optional<Integers> dense_integers(const Validator& validator, Place place, py::handle tensor) {
  const auto view = validator.validate(tensor, place);
  if (!view || view->dtype != DType::kInt64 || !view->is_dense()) return {};
  return Integers{reinterpret_cast<int64_t*>(view->data), view->numel()};
}

}  // namespace torchfast
