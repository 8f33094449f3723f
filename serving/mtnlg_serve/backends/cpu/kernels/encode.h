// Converts or quantizes fp32 activations into the panels that a format's matmul reads.
#pragma once

#include "rotation.h"
#include "short_sums.h"

// The values of one panel. The extra line keeps successive rows out of each other's cache sets.
typedef float Staged[MAX_PANEL_INPUTS + 16];

// Where a linear layer reads its inputs.
typedef struct {
    Panel *panels;
    int64_t format;
    float *shifts;  // Each row's dot product with the matrix's centres, if it has any.
} Encoded;

INLINE void store_floating(Format format, void *row, int64_t position, Floats values) {
    if (input_bits(format) == 16) store_bf16((uint16_t *)row + position, values);
    else store((float *)row + position, values);
}

// `rounded` has whole numbers in the low bits of each lane.
INLINE void store_integers(Format format, void *row, int64_t position, Words rounded) {
    if (input_bits(format) == 8) {
        Bytes bytes = low_bytes(rounded);
        memcpy((uint8_t *)row + position, &bytes, sizeof bytes);
    } else {
        Halves halves = low_halves(rounded);
        memcpy((uint16_t *)row + position, &halves, sizeof halves);
    }
}

INLINE Floats scale_for(Format format, Floats peaks) {
    return max_lanes(maximum(splat(1e-30f), peaks)) * (input_bits(format) == 8 ? 1 / 127.0f : 1 / 32767.0f);
}

INLINE Floats group_scale(Format format, const float *values) {
    if (has_short_sums(format)) return short_sum_scale(format, values);
    Floats peaks = {0};
    UNROLLED for (int position = 0; position < GROUP; position += LANES)
        peaks = maximum(peaks, absolute(load(values + position)));
    return scale_for(format, peaks);
}

// The values from `start` on that share a scale.
INLINE void quantize(Format format, const float *values, int start, int count, Floats scale, Panel *panel) {
    const Floats inverse = 1 / scale;
    Floats totals = {0};
    for (int position = start; position < start + count; position += 2 * LANES) {
        Floats pair[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            pair[half] = multiply_add(load(values + position + half * LANES), inverse, splat(ROUNDER));
            store_integers(format, panel->words, position + half * LANES, (Words)pair[half]);
        }
        totals += (pair[0] - ROUNDER) + (pair[1] - ROUNDER);
    }
    const Floats total = sum_lanes(totals);
    panel->offsets[start / GROUP] = has_short_sums(format)
                                        ? short_sum_offsets(format, totals)
                                        : __builtin_convertvector(total * (float)-weight_offset(format), Ints)[0];
    panel->scales[start / GROUP] = multiply_add(total, splat(0), scale)[0];  // A NaN must not vanish.
}

// Encodes `count` values of each of up to ENCODED_ROWS rows, and overwrites `values`.
#define ENCODED_ROWS 8
INLINE void encode_panels(Format format, Staged *values, int rows, int count, Panel *panels) {
    if (!is_integer(format)) {
        for (int row = 0; row < rows; row++)
            for (int position = 0; position < count; position += LANES)
                store_floating(format, panels[row].words, position, load(&values[row][position]));
        return;
    }
    // Separate loops, so that the CPU can work on the next scale while it waits for one.
    if (has_groups(format)) {
        for (int row = 0; row < rows; row++) {
            Floats scales[MAX_PANEL_INPUTS / GROUP];
            if (format == INT8) rotate_all(values[row], count);
            for (int start = 0; start < count; start += GROUP)
                scales[start / GROUP] = group_scale(format, values[row] + start);
            for (int start = 0; start < count; start += GROUP)
                quantize(format, values[row], start, GROUP, scales[start / GROUP], panels + row);
        }
        return;
    }
    Floats peaks[ENCODED_ROWS];
    for (int row = 0; row < rows; row++) peaks[row] = rotate_all(values[row], count);
    for (int row = 0; row < rows; row++)
        quantize(format, values[row], 0, count, scale_for(format, peaks[row]), panels + row);
}
