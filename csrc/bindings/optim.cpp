#include "bindings/optim.h"

#include <unordered_map>

namespace torchfast {
namespace {

// The address of an empty gradient or moment, since null would mean that there is none.
alignas(16) char no_elements;

struct KnownRule {
  std::string name;
  size_t moments;
  Scratch scratch;
  std::vector<py::handle> hyperparameters;  // their names, which are never freed
};

const std::vector<KnownRule>& known_rules() {
  static const std::vector<KnownRule> rules = [] {
    std::vector<KnownRule> found;
    for (int position = 0; position < Rules::kCount; ++position) {
      Rules::with<float>(position, [&](auto tag) {
        using Rule = typename decltype(tag)::Type;
        found.push_back({Rule::kName, Rule::kMoments, kScratchOf<Rule>, {}});
        for (const char* rest = Rule::kHyperNames; *rest != 0; rest += strspn(rest, ", ")) {
          const std::string name(rest, strcspn(rest, ", "));
          found.back().hyperparameters.push_back(PyUnicode_InternFromString(name.c_str()));
          rest += name.size();
        }
      });
    }
    return found;
  }();
  return rules;
}

int32_t position_of_rule(const std::string& name) {
  for (int32_t position = 0; position < Rules::kCount; ++position) {
    if (known_rules()[position].name == name) return position;
  }
  return -1;
}

DType dtype_named(const std::string& name) {
  if (name == "torch.float64") return DType::kFloat64;
  if (name == "torch.float32") return DType::kFloat32;
  if (name == "torch.bfloat16") return DType::kBFloat16;
  return name == "torch.float16" ? DType::kFloat16 : DType::kOther;
}

DType arithmetic_of(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

// Whether `with_element_step` has a kernel for this pair of dtypes.
bool takes_gradients(const KnownRule& rule, DType weights, DType gradients) {
  if (rule.scratch == Scratch::kWeights) {
    return is_float(gradients) && weights == arithmetic_of(gradients);
  }
  return gradients == weights || gradients == arithmetic_of(weights);
}

MomentFormat format_named(py::handle name) {
  if (name.equal(TF_NAME("float32"))) return MomentFormat::kFull;
  if (name.equal(TF_NAME("bfloat16"))) return MomentFormat::kBFloat16;
  if (name.equal(TF_NAME("packed"))) return MomentFormat::kPacked;
  throw py::value_error("the kernels know no format of moments of this name");
}

}  // namespace

OptimWork::OptimWork(const Validator& validator, Place place, const py::list& parameters,
                     const py::list& rules)
    : groups(rules.size()), validator_(validator), place_(place) {
  for (const py::handle rule : rules) {
    rule_of_.push_back(position_of_rule(rule.attr("name").cast<std::string>()));
  }
  Selection<OptimSegment> selection(parameters, [&](py::handle p) { return segment_of(p); });
  segments = std::move(selection.items);
  taken = std::move(selection.taken);
  rest = std::move(selection.rest);
  gradients.resize(segments.size());
  const auto by_group = [](const auto& a, const auto& b) { return a.group < b.group; };
  if (!std::is_sorted(segments.begin(), segments.end(), by_group)) {
    throw py::value_error("the parameters are not in the order of their groups");
  }
}

std::optional<OptimSegment> OptimWork::segment_of(py::handle parameter) {
  OptimSegment segment{};
  segment.group = parameter.attr(TF_NAME("group")).cast<int32_t>();
  segment.salt = parameter.attr(TF_NAME("position")).cast<uint32_t>();
  segment.rule = rule_of_.at(segment.group);
  const auto weights = validator_.validate(parameter.attr(TF_NAME("weights")), place_);
  if (segment.rule < 0 || !weights || !is_float(weights->dtype) || !weights->is_dense()) return {};
  segment.weights = weights->data;
  segment.size = weights->numel();
  segment.dtype = weights->dtype;

  const KnownRule& rule = known_rules()[segment.rule];
  const py::tuple moments = parameter.attr(TF_NAME("moments"));
  segment.format = format_named(parameter.attr(TF_NAME("format")).attr(TF_NAME("name")));
  const bool is_packed = segment.format == MomentFormat::kPacked;
  if (is_packed ? rule.moments != 2 || moments.size() != 1 : moments.size() != rule.moments) {
    throw py::value_error("the rule " + rule.name + " has other moments");
  }
  const bool is_full = segment.format == MomentFormat::kFull;
  if (weights->dtype == DType::kFloat64 && !is_full) return {};
  const DType compute = arithmetic_of(weights->dtype);
  segment.gradient_dtype = rule.scratch == Scratch::kGradients
                               ? compute
                               : dtype_named(py::str(parameter.attr(TF_NAME("gradient_dtype"))));
  if (!takes_gradients(rule, weights->dtype, segment.gradient_dtype)) return {};
  const DType stored = is_full ? compute : DType::kBFloat16;
  for (size_t k = 0; k < moments.size(); ++k) {
    const auto moment = validator_.validate(moments[k], place_);
    if (!moment || moment->dtype != stored || !moment->has_layout_of(*weights)) return {};
    segment.moments[k] = segment.size > 0 ? moment->data : &no_elements;
  }
  for (const auto& [name, counter] : {std::pair(TF_NAME("steps"), &segment.steps),
                                      std::pair(TF_NAME("started"), &segment.started)}) {
    const py::object tensor = parameter.attr(name);
    if (tensor.is_none()) continue;
    const auto view = validator_.validate(tensor, place_);
    if (!view || view->dtype != DType::kFloat32 || view->numel() != 1) return {};
    *counter = reinterpret_cast<float*>(view->data);
  }
  layouts_.push_back(weights->ndim);
  layouts_.insert(layouts_.end(), weights->shape, weights->shape + weights->ndim);
  layouts_.insert(layouts_.end(), weights->strides, weights->strides + weights->ndim);
  return segment;
}

GroupOptions OptimWork::options_of(py::handle rule, int32_t position) const {
  GroupOptions options{};
  options.maximize = rule.attr(TF_NAME("maximize")).cast<bool>();
  const std::vector<py::handle>& names = known_rules()[position].hyperparameters;
  for (size_t k = 0; k < names.size(); ++k) {
    const py::object value = rule.attr(names[k]);
    if (!validator_.is_plain(value)) {
      options.values[k].number = value.cast<double>();
      continue;
    }
    const auto view = validator_.validate(value, place_);
    if (!view || view->dtype > DType::kFloat32 || view->numel() != 1) {
      throw py::value_error(
          "a hyperparameter must be one float32 or float64 on the table's device");
    }
    options.values[k].address = view->data;
    options.kinds[k] =
        view->dtype == DType::kFloat64 ? GroupOptions::kDoubleTensor : GroupOptions::kFloatTensor;
  }
  return options;
}

std::vector<size_t> OptimWork::read(const py::list& rules, const py::list& all) {
  if (rules.size() != groups.size() || all.size() != taken.size() + rest.size()) {
    throw py::value_error("the groups or the gradients do not match the table's parameters");
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    if (rule_of_[i] >= 0) groups[i] = options_of(rules[i], rule_of_[i]);
  }
  std::vector<size_t> refused;
  const int64_t* layout = layouts_.data();
  for (size_t i = 0; i < segments.size(); ++i, layout += 1 + 2 * *layout) {
    gradients[i] = nullptr;
    const py::handle tensor = PyList_GET_ITEM(all.ptr(), taken[i]);
    if (tensor.is_none()) continue;
    const auto view = validator_.validate(tensor, place_);
    const int64_t ndim = layout[0], *shape = layout + 1;
    if (view && view->dtype == segments[i].gradient_dtype &&
        view->has_layout(ndim, shape, shape + ndim)) {
      gradients[i] = segments[i].size > 0 ? view->data : &no_elements;
    } else {
      refused.push_back(taken[i]);
    }
  }
  return refused;
}

// Segments are matched by address, because the model and the optimizer may hold different tensor
// objects for the same memory.
std::vector<int64_t> OptimWork::match(const std::vector<EmaSegment>& averaged) const {
  std::unordered_map<const void*, size_t> free;
  for (size_t i = 0; i < segments.size(); ++i) free[segments[i].weights] = i;
  std::vector<int64_t> positions;
  for (const EmaSegment& ema : averaged) {
    const auto found = is_average_type(ema.average_type) ? free.find(ema.source) : free.end();
    const bool matches = found != free.end() && segments[found->second].size == ema.size &&
                         segments[found->second].dtype == ema.source_type;
    positions.push_back(matches ? int64_t(found->second) : -1);
    if (matches) free.erase(found);
  }
  return positions;
}

NormLimit OptimWork::norm_limit(py::handle value) const {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()))
    return {value.cast<double>(), nullptr};
  return {0, doubles(value, 1)};
}

double* OptimWork::doubles(py::handle tensor, size_t count) const {
  return reinterpret_cast<double*>(record_in(validator_, place_, tensor, count * sizeof(double)));
}

StepOptions OptimWork::step_options(py::handle options) const {
  return {norm_limit(options.attr(TF_NAME("max_norm"))),
          norm_limit(options.attr(TF_NAME("skip_norm"))),
          options.attr(TF_NAME("has_norm")).cast<bool>(),
          options.attr(TF_NAME("skip_nonfinite")).cast<bool>(),
          optional_float(validator_, place_, options.attr(TF_NAME("grad_scale"))),
          optional_float(validator_, place_, options.attr(TF_NAME("found_inf")))};
}

StepRecord* OptimWork::step_record(py::handle tensor) const {
  if (tensor.is_none()) return nullptr;
  return reinterpret_cast<StepRecord*>(record_in(validator_, place_, tensor, sizeof(StepRecord)));
}

}  // namespace torchfast
