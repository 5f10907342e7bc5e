// The cost of recurrent layers, in integers that saturate instead of wrapping.
#pragma once

#include "core/dtype.h"

namespace torchfast {

// Bit flags. Python has the messages, in ops/rnn.py.
constexpr int64_t kNegativeLength = 1, kBadConfiguration = 2, kCountOverflow = 4;

struct Saturating {
  uint64_t value;

  TF_INLINE Saturating(uint64_t v) : value(v) {}
  TF_INLINE explicit operator uint64_t() const { return value; }

  TF_INLINE friend Saturating operator+(Saturating a, Saturating b) {
    const uint64_t sum = a.value + b.value;
    return sum < a.value ? UINT64_MAX : sum;
  }

  TF_INLINE friend Saturating operator*(Saturating a, Saturating b) {
    return product_overflows(a.value, b.value) ? UINT64_MAX : a.value * b.value;
  }
};

// A matrix of integers. A stride of 0 broadcasts.
struct IntMatrix {
  const int64_t* data;
  int64_t row_stride, column_stride;

  TF_INLINE int64_t operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// The costs per hidden unit: gates, elementwise operations, and additions of biases.
struct RnnCell {
  int64_t gates, pointwise, bias_adds;
};

struct RnnCase {
  int64_t input, hidden, layers, bidirectional, bias, proj, length;

  // If this is true, no count reaches 2^62, and the arithmetic need not saturate.
  TF_INLINE bool is_small() const {
    return (uint64_t(input | hidden | proj | length) >> 16 | uint64_t(layers) >> 8) == 0;
  }

  // Writes the two counts, and returns the faults. Number is Saturating, or uint64_t if `is_small`.
  template <class Number>
  TF_INLINE int64_t count(RnnCell cell, int64_t& macs, int64_t& elementwise) const {
    const Number directions = uint64_t(bidirectional) + 1, output = proj > 0 ? proj : hidden;
    // The total width that the layers' gates read: their inputs, and their own previous outputs.
    const Number read = (Number(uint64_t(layers) - 1) * directions + layers) * output + input;
    const Number units = directions * hidden * length;
    const auto m = uint64_t(units * (read * cell.gates + Number(layers) * proj));
    const auto e = uint64_t(units * layers * (Number(bias) * cell.bias_adds + cell.pointwise));
    macs = int64_t(m);
    elementwise = int64_t(e);

    const int64_t proj_limit = cell.gates == 4 ? hidden : 1;  // only an LSTM projects
    const bool bad = ((input | proj) < 0) | (hidden < 1) | (layers < 1) | (proj >= proj_limit) |
                     (uint64_t(bidirectional | bias) >> 1 != 0);
    const bool overflow = (m >> 62 | e >> 63) != 0;  // twice the macs must fit too
    return (length < 0) * kNegativeLength | bad * kBadConfiguration | overflow * kCountOverflow;
  }
};

// The configurations and the sequence lengths, broadcast to matrices of one shape.
struct RnnJob {
  static constexpr int kOperands = 7;

  RnnCell cell;
  IntMatrix operands[kOperands];  // in the order of RnnCase
  int64_t* macs;                  // both results are contiguous
  int64_t* elementwise;
  int64_t rows, columns;

  TF_INLINE int64_t count(int64_t index) const {
    const int64_t r = index / columns, c = index % columns;
    const IntMatrix* o = operands;
    const RnnCase one{o[0](r, c), o[1](r, c), o[2](r, c), o[3](r, c),
                      o[4](r, c), o[5](r, c), o[6](r, c)};
    return one.count<Saturating>(cell, macs[index], elementwise[index]);
  }
};

// The state of a meter: two int64 values in a tensor.
struct TokenTotal {
  int64_t tokens;
  int64_t faults;
};

// The sum of lengths[begin], lengths[begin + step], ... below `end`.
TF_INLINE TokenTotal sum_lengths(const int64_t* lengths, int64_t begin, int64_t end, int64_t step) {
  Saturating sum = 0;
  int64_t faults = 0;
  for (int64_t i = begin; i < end; i += step) {
    faults |= lengths[i] < 0 ? kNegativeLength : 0;
    sum = sum + greater(lengths[i], int64_t{0});
  }
  if (sum.value > INT64_MAX) return {0, faults | kCountOverflow};
  return {int64_t(sum.value), faults};
}

TF_INLINE int64_t overflow_of_sum(uint64_t a, uint64_t b) {
  return a + b > INT64_MAX ? kCountOverflow : 0;
}

}  // namespace torchfast
