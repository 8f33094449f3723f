// Converts or quantizes fp32 activations into the panels that a format's matmul reads.
#pragma once

#include "rotation.h"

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

// One group, which starts at `start`. `peaks` has each lane's largest magnitude.
INLINE void quantize(Format format, const float *values, int start, int count, Floats peaks, Panel *panel) {
    const float limit = input_bits(format) == 8 ? 127 : 32767;
    const Floats peak = max_lanes(maximum(splat(1e-30f), peaks)), inverse = limit / peak;
    Floats total = {0};
    for (int position = start; position < start + count; position += 2 * LANES) {
        Floats pair[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            pair[half] = multiply_add(load(values + position + half * LANES), inverse, splat(ROUNDER));
            store_integers(format, panel->words, position + half * LANES, (Words)pair[half]);
        }
        total += (pair[0] - ROUNDER) + (pair[1] - ROUNDER);
    }
    total = sum_lanes(total);
    panel->offsets[start / INT4_GROUP] = __builtin_convertvector(total * (float)-weight_offset(format), Ints)[0];
    panel->scales[start / INT4_GROUP] = multiply_add(total, splat(0), peak / limit)[0];  // A NaN must not vanish.
}

INLINE Floats int4_group_peaks(const float *values) {
    Floats peaks = {0};
    UNROLLED for (int position = 0; position < INT4_GROUP; position += LANES)
        peaks = maximum(peaks, absolute(load(values + position)));
    return peaks;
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
    if (format == INT4) {
        for (int row = 0; row < rows; row++)
            for (int start = 0; start < count; start += INT4_GROUP)
                quantize(format, values[row], start, INT4_GROUP, int4_group_peaks(values[row] + start), panels + row);
        return;
    }
    // Two loops, so that the CPU can work on the next row while it waits for one's peak.
    Floats peaks[ENCODED_ROWS];
    for (int row = 0; row < rows; row++) peaks[row] = rotate_all(values[row], count);
    for (int row = 0; row < rows; row++) quantize(format, values[row], 0, count, peaks[row], panels + row);
}
