// Dropout's masks, as dropout.py defines them.
#pragma once

#include "vector.h"

typedef struct {
    const uint64_t *seeds;  // One for each row; NULL for no dropout.
    uint64_t site, head_step;
    int64_t threshold;
    float gain;
} Dropout;

INLINE uint64_t row_state(const Dropout *dropout, int64_t row, int64_t head) {
    return dropout->seeds[row] + dropout->site + head * dropout->head_step;
}

// What a row's elements from `column` on are multiplied by: the gain, or 0.
INLINE Floats dropout_factors(const Dropout *dropout, uint64_t state, int64_t column) {
    Words bits = ((Words)lane_numbers() + (uint32_t)column) * 0x61C88647u + (uint32_t)state;
    bits = (bits ^ bits >> 16 ^ (uint32_t)(state >> 32)) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return choose((Ints)bits >= (int32_t)dropout->threshold, splat(dropout->gain), splat(0));
}
