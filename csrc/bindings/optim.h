// The Python bindings of the optimizer's step, shared by the CPU and CUDA modules: see device.h.
// A Device also has the classes `Optim` and `OptimAverages`.
#pragma once

#include "bindings/device.h"
#include "math/optim.h"

namespace torchfast {

// The parameters that the kernels take, and the gradients and hyperparameters of the current step.
class OptimWork {
 public:
  // `parameters` holds ops.optim.walk.Parameter, in the order of their groups, and `rules` the
  // ops.optim.rules.Rule of each group. Only the rules' names are read.
  OptimWork(const Validator& validator, Place place, const py::list& parameters,
            const py::list& rules);

  // Reads the groups' hyperparameters by name, and the gradients' addresses for all `parameters`.
  // Returns the positions of the table's parameters whose gradients the kernels cannot take in this
  // step, such as those of another layout. The caller keeps the tensors of both lists alive.
  std::vector<size_t> read(const py::list& rules, const py::list& gradients);

  // For each of the EMA's segments, the position of the segment that steps its source, or -1.
  std::vector<int64_t> match(const std::vector<EmaSegment>& averaged) const;

  // `options` is an ops.optim.record.StepOptions.
  StepOptions step_options(py::handle options) const;
  // Null for None.
  StepRecord* step_record(py::handle tensor) const;
  // Returns the data of a float64 tensor, and throws unless it has `count` elements.
  double* doubles(py::handle tensor, size_t count) const;

  std::vector<OptimSegment> segments;
  std::vector<const void*> gradients;  // one for each of `segments`
  std::vector<GroupOptions> groups;
  std::vector<size_t> taken, rest;

 private:
  std::optional<OptimSegment> segment_of(py::handle parameter);
  NormLimit norm_limit(py::handle value) const;
  GroupOptions options_of(py::handle rule, int32_t position) const;

  Validator validator_;
  Place place_;
  std::vector<int32_t> rule_of_;  // of each group: a position in `Rules`, or -1
  std::vector<int64_t> layouts_;  // of each segment in turn: its rank, shape and strides
};

template <class Device>
struct OptimTable {
  using Kernel = typename Device::Optim;

  Device device;
  OptimWork work;
  Kernel kernel;
  int64_t moves = 0;

  void move_weights(size_t segment, uintptr_t address) {
    void* weights = reinterpret_cast<void*>(address);
    work.segments.at(segment).weights = weights;
    ++moves;
    device.run(kernel, &Kernel::move_weights, segment, weights);
  }
};

// Splits an EMA's table into the averages that a fused optimizer step updates, and the rest.
template <class Device>
class DividedAverages {
 public:
  DividedAverages(const OptimTable<Device>& optimizer, const EmaTable<Device>& ema)
      : optimizer_(optimizer),
        ema_(ema),
        stepped_by_(optimizer.work.match(ema.segments)),
        table(ema.device.template make<typename Device::OptimAverages>(fused())),
        rest(ema.device, unfused(), ema.averages) {}

  // Updates the addresses of tensors that have moved in either table. Returns false if the split is
  // stale, because an average's source is no longer the weights that it was matched with.
  bool follow() {
    if (moves_ == optimizer_.moves + ema_.moves) return true;
    for (size_t i = 0, k = 0; i < stepped_by_.size(); ++i) {
      const void* source = ema_.segments[i].source;
      if (stepped_by_[i] >= 0) {
        if (source != optimizer_.work.segments[stepped_by_[i]].weights) return false;
      } else if (source != rest.segments[k++].source) {
        rest.move_source(k - 1, uintptr_t(source));
      }
    }
    moves_ = optimizer_.moves + ema_.moves;
    return true;
  }

 private:
  std::vector<FusedAverages> fused() const {
    std::vector<FusedAverages> entries(optimizer_.work.segments.size());
    for (size_t i = 0; i < stepped_by_.size(); ++i) {
      if (stepped_by_[i] >= 0) entries[stepped_by_[i]] = {ema_.segments[i], ema_.averages};
    }
    return entries;
  }

  Selection<EmaSegment> unfused() const {
    Selection<EmaSegment> work;
    for (size_t i = 0; i < stepped_by_.size(); ++i) {
      if (stepped_by_[i] >= 0) continue;
      work.items.push_back(ema_.segments[i]);
      work.taken.push_back(i);
    }
    return work;
  }

  const OptimTable<Device>& optimizer_;  // the caller keeps both tables alive
  const EmaTable<Device>& ema_;
  std::vector<int64_t> stepped_by_;
  int64_t moves_ = -1;

 public:
  typename Device::OptimAverages table;
  EmaTable<Device> rest;
};

template <class Device>
void bind_optim(py::module_& module, py::class_<Device>& device_class) {
  using Table = OptimTable<Device>;
  using Kernel = typename Table::Kernel;
  using Averages = DividedAverages<Device>;

  device_class.def("optim_table",
                   [](const Device& device, const py::list& parameters, const py::list& rules) {
                     OptimWork work(device.validator, device.place, parameters, rules);
                     Kernel kernel = device.template make<Kernel>(work.segments);
                     return Table{device, std::move(work), std::move(kernel)};
                   });
  py::class_<Averages>(module, "DividedAverages", py::module_local())
      .def_readonly("rest", &Averages::rest)
      .def("follow", &Averages::follow);
  py::class_<Table>(module, "OptimTable", py::module_local())
      .def_property_readonly("taken", [](const Table& table) { return table.work.taken; })
      .def_property_readonly("rest", [](const Table& table) { return table.work.rest; })
      .def("move_weights", &Table::move_weights)
      .def(
          "divide",
          [](const Table& table, const EmaTable<Device>& ema) { return Averages(table, ema); },
          py::keep_alive<0, 1>(), py::keep_alive<0, 2>())
      .def("read", [](Table& table, const py::list& rules,
                      const py::list& gradients) { return table.work.read(rules, gradients); })
      .def("decide",
           [](Table& table, py::handle options, py::handle record) {
             const OptimWork& work = table.work;
             if (record.is_none()) throw py::value_error("the decision needs a record");
             table.device.run(table.kernel, &Kernel::decide, work.gradients,
                              work.step_options(options), work.step_record(record));
           })
      .def("write_squares",
           [](Table& table, py::handle sums) {
             table.device.run(table.kernel, &Kernel::write_squares,
                              table.work.doubles(sums, table.work.segments.size()));
           })
      // All writes of a step. `averages` and `rest` are null without an EMA.
      .def("step", [](Table& table, py::handle record, const py::tuple& step,
                      const Averages* averages, EmaTable<Device>* rest, py::handle counting) {
        const Device& device = table.device;
        const OptimWork& work = table.work;
        const EmaStepSource ema = ema_step(device.validator, device.place, step);
        StepRecord* decided = work.step_record(record);
        count_update(device, counting);
        device.run(table.kernel, &Kernel::step, work.gradients, work.groups, decided,
                   averages != nullptr ? &averages->table : nullptr, ema);
        if (rest != nullptr) device.run(rest->kernel, &Device::Ema::update, ema, false);
      });
}

}  // namespace torchfast
