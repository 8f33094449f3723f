// Turns fp32 values into the inputs that a format's product takes.
#pragma once

#include "formats.h"

typedef float Strip[STRIP];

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

// `rounded` has whole numbers in the low bits of each lane.
INLINE void store_integers(Format format, void *row, int64_t position, Words rounded) {
    if (input_bits(format) == 8) {
        Bytes bytes = __builtin_convertvector(rounded, Bytes);
        memcpy((uint8_t *)row + position, &bytes, sizeof bytes);
    } else {
        Halves halves = __builtin_convertvector(rounded, Halves);
        memcpy((uint16_t *)row + position, &halves, sizeof halves);
    }
}

// Lane i of the result is the maximum, or the sum, of `rows[i]`. Far cheaper than reducing each on its own.
INLINE Floats reduce_each(Floats rows[LANES], bool to_maximum) {
    UNROLLED for (int level = 1; level < LANES; level *= 2) {
        const Ints lanes = lane_numbers(), upper = (lanes & level) != 0;
        UNROLLED for (int pair = 0; pair < LANES / 2 / level; pair++) {
            Floats kept = choose(upper, rows[2 * pair + 1], rows[2 * pair]);
            Floats swapped = swap_lanes(choose(upper, rows[2 * pair], rows[2 * pair + 1]), level);
            rows[pair] = to_maximum ? maximum(kept, swapped) : kept + swapped;
        }
    }
    return rows[0];
}

// Quantizes one group, from `start` on, of up to LANES rows.
INLINE void quantize_groups(Format format, const Strip *values, int count, int start, Block *blocks, int position) {
    const int end = start + group_size(format), group = (position + start) / group_size(format);
    const float limit = input_bits(format) == 8 ? 127 : 32767;
    Floats partial[LANES];
    for (int row = 0; row < LANES; row++) {
        partial[row] = splat(1e-30f);
        if (row < count)
            UNROLLED for (int column = start; column < end; column += LANES)
                partial[row] = maximum(partial[row], absolute(load(&values[row][column])));
    }
    const Floats peaks = reduce_each(partial, true);
    float inverses[LANES], scales[LANES];
    store(inverses, limit / peaks);
    for (int row = 0; row < count; row++) {
        Floats total = {0};
        UNROLLED for (int column = start; column < end; column += LANES) {
            Floats shifted = multiply_add(load(&values[row][column]), splat(inverses[row]), splat(ROUNDER));
            store_integers(format, blocks[row].words, position + column, (Words)shifted);
            total += shifted - ROUNDER;
        }
        partial[row] = total;
    }
    const Floats totals = reduce_each(partial, false);
    int32_t offsets[LANES];
    store(offsets, (Floats) __builtin_convertvector(totals * (float)-weight_offset(format), Ints));
    store(scales, multiply_add(totals, splat(0), peaks * (1 / limit)));  // A NaN input must not vanish.
    for (int row = 0; row < count; row++) blocks[row].scales[group] = scales[row], blocks[row].offsets[group] = offsets[row];
}

// Encodes the 64 values from `column` on, of `count` (up to LANES) rows from `first` on, out of `all_rows`.
INLINE void encode_strips(Format format, const Encoded *target, int64_t all_rows, int64_t first, int count,
                          uint64_t column, const Strip *values) {
    const int position = column % block_inputs(format);
    Block *blocks = target->blocks + column / block_inputs(format) * all_rows + first;
    if (is_integer(format)) {
        for (int start = 0; start < STRIP; start += group_size(format))
            quantize_groups(format, values, count, start, blocks, position);
        return;
    }
    for (int row = 0; row < count; row++)
        UNROLLED for (int start = 0; start < STRIP; start += LANES)
            store_floating(format, blocks[row].words, position + start, load(&values[row][start]));
}
