#pragma once

#include "math/rnn.h"

namespace torchfast::cuda {

// Both functions OR their fault flags into `faults` or `total->faults`. Neither synchronizes.
void count_rnn(void* stream, const RnnJob& job, int64_t* faults);
void add_tokens(void* stream, const int64_t* lengths, int64_t size, TokenTotal* total);

}  // namespace torchfast::cuda
