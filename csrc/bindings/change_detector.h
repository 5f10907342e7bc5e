// Detects any change to a model that would invalidate a cache's raw pointers. The pure-Python
// fallback is in ops/change_detection.py.
#pragma once

#include <unordered_map>

#include "bindings/dict_version.h"
#include "bindings/validator.h"
#include "core/spans.h"

namespace torchfast {

class ChangeDetector {
 public:
  explicit ChangeDetector(const Validator& validator) : validator_(validator) {}

  // `dicts` holds (dict, the items that the cache saw, whether those were all of its items).
  // A set in place of a value allows any value, for as long as the key is in that set.
  // `tensors` holds (tensor, the alias that the cache saw, whether the cache writes to it,
  // on_move). Unless `on_move` is None, the tensor may be replaced by one of the same dtype, device
  // and layout, and `on_move` is then called with the new address. Returns the positions of the
  // tensors that did not pass validation, which the caller must watch.
  std::vector<size_t> add(const py::list& dicts, const py::list& tensors);

  // Returns None if the cache is stale, and always from then on. Otherwise it returns the tensors'
  // storages, which the caller holds so that another thread cannot free them under a kernel.
  py::object check(bool allow_moves);

  // Reports the held objects to Python's garbage collector, since a model may refer to its own EMA.
  int traverse(visitproc visit, void* arg) const;

 private:
  struct Item {
    py::object key, value;
  };
  struct Dict {
    py::object dict;
    size_t first_item, items;
    bool whole;
  };
  // The fields that every check reads. The struct is kept small, since it is rarely in the CPU
  // cache.
  struct Tensor {
    py::object object, weak_storage;
    void* implementation;  // the TensorImpl, or null if the shortcuts cannot be used
    char* data;
    size_t first_word;  // in `words_`
    int32_t ndim, torch_dtype;
  };
  struct Details {
    py::object on_move;
    Place place;
    int32_t format;
    int64_t extent;
    bool is_written;
  };

  bool dicts_unchanged();
  bool items_unchanged(const Dict& dict);
  bool metadata_unchanged(size_t position) const;
  bool has_layout(const Tensor& tensor, int64_t ndim, const int64_t* shape,
                  const int64_t* strides) const;
  bool is_alike(size_t position, const View& view) const;
  bool follow(size_t position, bool allow_moves);
  void find_written_spans();
  void remember_memory(Tensor& tensor, py::handle seen, const View& view, py::handle storage) const;

  Validator validator_;
  std::vector<DictVersion> versions_;  // one for each of `dicts_`
  std::vector<size_t> unversioned_;    // positions in `dicts_`
  std::vector<Dict> dicts_;
  std::vector<Item> items_;
  std::vector<Tensor> tensors_;
  std::vector<Details> details_;  // one for each of `tensors_`
  std::vector<int64_t> words_;    // each tensor's shape, then its strides
  std::unordered_map<PyObject*, size_t> movable_;
  SortedSpans written_;
  uint64_t epoch_ = UINT64_MAX;
  bool stale_ = false, has_written_tensor_moved_ = false;
};

}  // namespace torchfast
