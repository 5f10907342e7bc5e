// A kernel's table: built once on the host, then kept on the device. It lets one launch cover any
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
constexpr int kUnitsPerThread = 4;  // unless a kernel is tuned to another number

// The most bytes of kernel arguments that every GPU and driver accepts.
constexpr size_t kMaxArgumentBytes = 4096;

// The minimum number of blocks per multiprocessor for __launch_bounds__, which limits a kernel's
// registers. A kernel may set it as `kMinBlocks`. With 1, ptxas never spills to fit more blocks.
template <class Kernel, class = void>
constexpr int kResidentBlocks = 1;
template <class Kernel>
constexpr int kResidentBlocks<Kernel, std::void_t<decltype(Kernel::kMinBlocks)>> =
    Kernel::kMinBlocks;

// For kernels that round stochastically. Before sm_90, four blocks leave them too few registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kRoundingBlocks = 3;
#else
constexpr int kRoundingBlocks = 4;
#endif

TF_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The last position below `count` whose key is at most `value`. The keys ascend, and the first
// is at most `value`.
template <class Key>
TF_INLINE int last_at_most(int64_t value, int count, Key&& key) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    const int middle = low + (high - low + 1) / 2;
    if (key(middle) <= value) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// A table's device memory and stream. The kernels allocate nothing themselves.
class Workspace {
 public:
  virtual ~Workspace() = default;

  // Copies `table` to the device, followed by `spare` bytes. The result is aligned to 16 bytes.
  virtual char* upload(const std::vector<char>& table, size_t spare) = 0;
  // The stream for the next launch.
  virtual void* stream() = 0;
  // Synchronizes the stream, and returns the table's first word.
  virtual int64_t result() = 0;
};

template <class Item>
struct Grid {
  const Item* items;
  const int64_t* first_unit;  // the first unit of each item, followed by the total
  const int32_t* first_item;  // the first item of each block, followed by the last item
  int64_t units, units_per_block, blocks;

  // Calls `f(item's position, unit within the item)` for each unit of a thread.
  template <class F>
  TF_INLINE void for_each_unit(int64_t block, int thread, F&& f) const {
    const int64_t end = lesser((block + 1) * units_per_block, units);
    int32_t item = first_item[block];
    for (int64_t unit = block * units_per_block + thread; unit < end; unit += kThreads) {
      const int64_t* starts = first_unit + item;
      item +=
          last_at_most(unit, first_item[block + 1] - item + 1, [&](int i) { return starts[i]; });
      f(item, unit - first_unit[item]);
    }
  }
};

class TableBuilder {
 public:
  // Where the parts of a Grid lie in the table.
  struct Offsets {
    size_t items, first_unit, first_item;
    int64_t units, units_per_block;

    template <class Item>
    Grid<Item> at(const char* base) const {
      return {reinterpret_cast<const Item*>(base + items),
              reinterpret_cast<const int64_t*>(base + first_unit),
              reinterpret_cast<const int32_t*>(base + first_item),
              units,
              units_per_block,
              divide_up(units, units_per_block)};
    }
  };

  explicit TableBuilder(int64_t first_word) { append(std::vector<int64_t>{first_word}); }

  template <class Item, class Units>
  Offsets add_grid(const std::vector<Item>& items, Units units_of,
                   int units_per_thread = kUnitsPerThread) {
    const int64_t units_per_block = kThreads * units_per_thread;
    std::vector<int64_t> first_unit{0};
    std::vector<int32_t> first_item;
    for (size_t i = 0; i < items.size(); ++i) {
      first_unit.push_back(first_unit.back() + units_of(items[i]));
      first_item.resize(divide_up(first_unit.back(), units_per_block), int32_t(i));
    }
    first_item.push_back(int32_t(items.size()) - 1);
    return {append(items), append(first_unit), append(first_item), first_unit.back(),
            units_per_block};
  }

  const std::vector<char>& bytes() const { return bytes_; }

  // Appends the values, padded to 16 bytes, and returns their byte offset.
  template <class T>
  size_t append(const std::vector<T>& values) {
    const size_t offset = bytes_.size();
    const char* data = reinterpret_cast<const char*>(values.data());
    bytes_.insert(bytes_.end(), data, data + values.size() * sizeof(T));
    bytes_.resize(divide_up(bytes_.size(), 16) * 16);
    return offset;
  }

 private:
  std::vector<char> bytes_;
};

}  // namespace torchfast::cuda
