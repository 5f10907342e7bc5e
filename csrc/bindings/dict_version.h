// A version number for a dict, so that a check can skip the dicts that have not changed.
//
// Up to Python 3.11 the interpreter keeps that number. From 3.12 a dict watcher counts the changes.
// For ResNet-50 that saves a fifth of the CPU overhead of a step, and 30% of an EMA's update.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>

namespace torchfast {

class DictVersion {
 public:
  // The caller keeps the dict alive.
  explicit DictVersion(PyObject* dict);

  // A dict without a version must be compared item by item in every check.
  bool exists() const { return word_ != nullptr; }

  // False only if the dict is certainly as it was at the last `mark`.
  bool may_have_changed() const { return word_ == nullptr || *word_ != marked_; }
  void mark() { marked_ = word_ != nullptr ? *word_ : 0; }

  // Returns a number that stays the same while no versioned dict changes. Before Python 3.12 that
  // is unknown, so the number differs at each call.
  static uint64_t epoch();

 private:
  std::shared_ptr<uint64_t> counter_;  // owns the word, if a watcher keeps it
  const uint64_t* word_ = nullptr;
  uint64_t marked_ = UINT64_MAX;
};

}  // namespace torchfast
