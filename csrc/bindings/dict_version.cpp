#include "bindings/dict_version.h"

#include <unordered_map>

namespace torchfast {
namespace {

uint64_t changes = 0;  // the GIL guards all state of this file

}  // namespace

#if PY_VERSION_HEX < 0x030C0000

DictVersion::DictVersion(PyObject* dict)
    : word_(&reinterpret_cast<PyDictObject*>(dict)->ma_version_tag) {}

uint64_t DictVersion::epoch() { return ++changes; }

#else

namespace {

// Never destroyed, because dicts still change while the interpreter shuts down.
auto& counters = *new std::unordered_map<PyObject*, std::shared_ptr<uint64_t> >;

// A dict stays watched until it is freed, or changes when nobody holds its counter any more.
int watcher();

int count_change(PyDict_WatchEvent event, PyObject* dict, PyObject*, PyObject*) {
  const auto found = counters.find(dict);
  if (found == counters.end()) return 0;
  *found->second = ++changes;
  if (event == PyDict_EVENT_DEALLOCATED || found->second.use_count() == 1) {
    counters.erase(found);
    PyDict_Unwatch(watcher(), dict);
  }
  return 0;
}

// Returns the id of the dict watcher, or a negative number if the interpreter has none left.
int watcher() {
  static const int id = [] {
    const int added = PyDict_AddWatcher(count_change);
    if (added < 0) PyErr_Clear();
    return added;
  }();
  return id;
}

}  // namespace

DictVersion::DictVersion(PyObject* dict) {
  // An object's attributes may be in a split table, whose writes Python 3.13 does not report.
  const bool is_split = reinterpret_cast<PyDictObject*>(dict)->ma_values != nullptr;
  if (is_split || watcher() < 0) return;
  if (PyDict_Watch(watcher(), dict) != 0) throw pybind11::error_already_set();
  std::shared_ptr<uint64_t>& counter = counters[dict];
  if (!counter) counter = std::make_shared<uint64_t>(0);
  counter_ = counter;
  word_ = counter_.get();
}

uint64_t DictVersion::epoch() { return changes; }

#endif

}  // namespace torchfast
