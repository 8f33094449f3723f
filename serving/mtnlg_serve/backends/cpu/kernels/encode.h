// Turns fp32 values into the inputs that a format's product takes.
#pragma once

#include "formats.h"

#define STRIP_VECTORS (STRIP / LANES)

// Where a linear layer reads its inputs.
typedef struct {
    Block *blocks;
    int64_t format;
    float *shifts;  // Each row's product with the matrix's centres, if it has any.
} Encoded;

INLINE void store_floating(Format format, void *row, int64_t position, Floats values) {
    if (input_bits(format) == 16) store_bf16((uint16_t *)row + position, values);
    else store((float *)row + position, values);
}

// `rounded` has its whole numbers in the low bits of each lane.
INLINE void store_integers(Format format, void *row, int64_t position, Words rounded) {
    if (input_bits(format) == 8) {
        Bytes bytes = __builtin_convertvector(rounded, Bytes);
        memcpy((uint8_t *)row + position, &bytes, sizeof bytes);
    } else {
        Halves halves = __builtin_convertvector(rounded, Halves);
        memcpy((uint16_t *)row + position, &halves, sizeof halves);
    }
}

INLINE void quantize_group(Format format, const Floats *values, Block *block, int position) {
    const int vectors = group_size(format) / LANES, group = position / group_size(format);
    const float limit = input_bits(format) == 8 ? 127 : 32767;
    Floats peak = splat(1e-30f), total = {0};
    UNROLLED for (int vector = 0; vector < vectors; vector++) peak = maximum(peak, absolute(values[vector]));
    peak = max_lanes(peak);
    Floats scale = peak * (1 / limit), inverse = limit / peak;
    UNROLLED for (int vector = 0; vector < vectors; vector++) {
        Floats shifted = multiply_add(values[vector], inverse, splat(ROUNDER)), whole = shifted - ROUNDER;
        store_integers(format, block->words, position + vector * LANES, (Words)shifted);
        total += whole;
    }
    total = sum_lanes(total);
    block->scales[group] = multiply_add(total, splat(0), scale)[0];  // A NaN input must not vanish.
    block->offsets[group] = __builtin_convertvector(total * (float)-weight_offset(format), Ints)[0];
}

// Encodes the 64 values from `column` on, of one of `rows` rows.
INLINE void encode_strip(Format format, const Encoded *target, int64_t rows, int64_t row, uint64_t column,
                         Floats values[STRIP_VECTORS]) {
    const int position = column % block_inputs(format);
    Block *block = target->blocks + column / block_inputs(format) * rows + row;
    if (!is_integer(format)) {
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++)
            store_floating(format, block->words, position + vector * LANES, values[vector]);
        return;
    }
    UNROLLED for (int start = 0; start < STRIP; start += group_size(format))
        quantize_group(format, values + start / LANES, block, position + start);
}
