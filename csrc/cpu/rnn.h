#pragma once

#include "math/rnn.h"

namespace torchfast::cpu {

// Both functions OR their fault flags into `faults` or `total->faults`.
void count_rnn(const RnnJob& job, int64_t* faults);
void add_tokens(const int64_t* lengths, int64_t size, TokenTotal* total);

}  // namespace torchfast::cpu
