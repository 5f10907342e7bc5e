// A plan's table: built once on the host, then kept on the device. It lets one launch cover any
// number of tensors.
//
// Work is cut into units of a few elements, one for a thread at a time. The units of all items
// are numbered in one range, so that small items share a block.
#pragma once

#include <memory>
#include <vector>

#include "core/dtype.h"

namespace torchfast::cuda {

constexpr int kThreads = 256;
constexpr int kUnitsPerThread = 4;
constexpr int64_t kUnitsPerBlock = kThreads * kUnitsPerThread;

TF_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A plan's device memory and stream. The kernels allocate nothing themselves.
class Workspace {
 public:
  virtual ~Workspace() = default;

  // Copies `table` to the device, followed by `spare` bytes. The result is aligned to 16 bytes.
  virtual char* upload(const std::vector<char>& table, size_t spare) = 0;
  // The stream for the next launch.
  virtual void* stream() = 0;
  // Waits for the stream, and returns the table's first word.
  virtual int64_t result() = 0;
};

template <class Item>
struct Grid {
  const Item* items;
  const int64_t* first_unit;  // of each item, then the total
  const int32_t* first_item;  // of each block, then the last item
  int64_t units;

  TF_INLINE int64_t blocks() const { return divide_up(units, kUnitsPerBlock); }

  // Calls `f(item's position, unit within the item)` for each unit of a thread.
  template <class F>
  TF_INLINE void for_each_unit(int64_t block, int thread, F&& f) const {
    const int64_t end = lesser((block + 1) * kUnitsPerBlock, units);
    int32_t item = first_item[block];
    for (int64_t unit = block * kUnitsPerBlock + thread; unit < end; unit += kThreads) {
      for (int32_t last = first_item[block + 1]; item < last;) {
        const int32_t middle = item + (last - item + 1) / 2;
        if (first_unit[middle] <= unit) {
          item = middle;
        } else {
          last = middle - 1;
        }
      }
      f(item, unit - first_unit[item]);
    }
  }
};

class TableBuilder {
 public:
  // Where the parts of a Grid lie in the table.
  struct Offsets {
    size_t items, first_unit, first_item;
    int64_t units;

    template <class Item>
    Grid<Item> at(const char* base) const {
      return {reinterpret_cast<const Item*>(base + items),
              reinterpret_cast<const int64_t*>(base + first_unit),
              reinterpret_cast<const int32_t*>(base + first_item), units};
    }
  };

  explicit TableBuilder(int64_t first_word) { append(std::vector<int64_t>{first_word}); }

  template <class Item, class Units>
  Offsets add_grid(const std::vector<Item>& items, Units units_of) {
    std::vector<int64_t> first_unit{0};
    std::vector<int32_t> first_item;
    for (size_t i = 0; i < items.size(); ++i) {
      first_unit.push_back(first_unit.back() + units_of(items[i]));
      first_item.resize(divide_up(first_unit.back(), kUnitsPerBlock), int32_t(i));
    }
    first_item.push_back(int32_t(items.size()) - 1);
    return {append(items), append(first_unit), append(first_item), first_unit.back()};
  }

  const std::vector<char>& bytes() const { return bytes_; }

 private:
  template <class T>
  size_t append(const std::vector<T>& values) {
    const size_t offset = bytes_.size();
    const char* data = reinterpret_cast<const char*>(values.data());
    bytes_.insert(bytes_.end(), data, data + values.size() * sizeof(T));
    bytes_.resize(divide_up(bytes_.size(), 16) * 16);
    return offset;
  }

  std::vector<char> bytes_;
};

}  // namespace torchfast::cuda
