// AVX2 has no dot product of bytes. Its byte multiply adds pairs of products in 16 bits, and widening every pair would
// take as long again. So a group's products are summed in 16 bits too, and widened once.
//
// Each half of a word has its own sum, of 16 of the group's inputs. The stored weights' offset may wrap it around, but
// the sum starts from what cancels that, so only the true sum must fit. By Cauchy-Schwarz it is at most the norm of
// the 16 weights times that of the 16 inputs, and the scales of both are chosen to keep that below 2^15. A pair of
// products saturates instead of wrapping, so a pair of inputs must also sum to at most 128.
#pragma once

#include "formats.h"

// Rounding 16 numbers adds up to 2 to their norm. int4's levels lie within 64 of their offset.
#define INT8_WEIGHT_NORM 224.0f
INLINE float input_norm(Format format) { return INT16_MAX / (format == INT8 ? INT8_WEIGHT_NORM + 2 : 256) - 2; }

// Adds up the lanes whose inputs go into the same half of a word.
INLINE Floats sum_by_half(Floats values) {
    values += swap_lanes(values, 1);
    return values + swap_lanes(values, 4);
}

// The squared norms of a group's two halves, in lanes 0 and 2. `gain` keeps the squares within fp32's range.
INLINE Floats squared_norms(const float *group, Floats gain) {
    Floats squares = {0};
    UNROLLED for (int position = 0; position < GROUP; position += LANES) {
        const Floats values = load(group + position) * gain;
        squares = multiply_add(values, values, squares);
    }
    return sum_by_half(squares);
}

// The smallest scale for a group of inputs, in every lane.
INLINE Floats short_sum_scale(Format format, const float *group) {
    Floats peak = splat(1e-30f);
    UNROLLED for (int position = 0; position < GROUP; position += LANES) {
        const Floats values = load(group + position);
        peak = maximum(peak, maximum(absolute(values), absolute(values + swap_lanes(values, 1))));
    }
    peak = max_lanes(peak);
    const Floats squares = squared_norms(group, 1 / peak);
    const float norm = __builtin_sqrtf(squares[0] > squares[2] ? squares[0] : squares[2]);
    return peak * maximum(splat(1 / 127.0f), splat(norm * (1 / input_norm(format))));
}

// The word that both sums start from. `totals` has each lane's sum of the rounded inputs.
INLINE int32_t short_sum_offsets(Format format, Floats totals) {
    const Words offsets = (Words)__builtin_convertvector(sum_by_half(totals) * (float)-weight_offset(format), Ints);
    return (offsets[0] & 0xFFFF) | offsets[2] << 16;
}

INLINE Floats widen_sums(Floats halves) {
#if LANES == 8
    return (Floats)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
#else
    __builtin_unreachable();
#endif
}
