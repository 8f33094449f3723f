// The online softmax of a tile of queries over one chunk of the context. Scores are in powers of 2.
//
// Each pass ends in a reduction over the lanes, which the next must wait for. So a pass takes all of the tile's rows
// before the next starts, and the CPU works on one row while it finishes another.
#pragma once

#include <math.h>

#include "functions.h"
#include "products.h"

#define CHAINS 4  // Running maxima and sums, so that no addition waits for the one before.
#define EACH_OF_CHUNK(token, chain)                                                                                    \
    NOT_UNROLLED for (int64_t start = 0; start < CHUNK; start += CHAINS * LANES)                                       \
        UNROLLED for (int64_t chain = 0, token = start; chain < CHAINS; chain++, token += LANES)

typedef struct {
    Floats total;  // Of its softmax weights so far, by lane. A token's lane depends only on its position.
    float top;     // Its largest score so far.
    float slope;   // ALiBi's, or 0.
    float scale;   // Of an integer query, with what cancels the keys' offset.
    int32_t offset, position;
    float *destination;
} Query;

// The tokens of a chunk that a query attends to.
typedef struct {
    int oldest, newest;
} Span;

INLINE Ints lies_outside(Span span, int token) {
    const Ints tokens = lane_numbers() + token;
    return (tokens < span.oldest) | (tokens > span.newest);
}

// What a pass does to the scores. Each kind includes the one before it.
typedef enum { PLAIN, MASKED, BIASED } Pass;

// Leaves the scores as floats that lack only the query's scale, unless they are biased, and raises its top. Gives the
// old top less the new.
INLINE float find_top(Format format, Pass pass, Span span, const Chunk *chunk, float *scores, Query *query) {
    const uint32_t offset = query->offset;
    Floats tops[CHAINS];
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) tops[chain] = splat(-INFINITY);
    EACH_OF_CHUNK(token, chain) {
        Floats score = load(scores + token);
        if (format == KV_INT8) score = (Floats)((Words)score + offset);
        if (is_integer(format)) score = to_floats((Ints)score) * load(chunk->key_scales + token);
        if (pass == BIASED)
            score = multiply_add(to_floats(lane_numbers() + (int)(token - span.newest)), splat(query->slope),
                                 is_integer(format) ? score * query->scale : score);
        if (pass >= MASKED) score = choose(lies_outside(span, token), splat(-INFINITY), score);
        if (pass >= MASKED || is_integer(format)) store(scores + token, score);
        tops[chain] = maximum(score, tops[chain]);
    }
    Floats top = max_lanes(maximum(maximum(tops[0], tops[1]), maximum(tops[2], tops[3])));
    if (is_integer(format) && pass != BIASED) top *= query->scale;
    const float before = query->top;
    query->top = maximum(top, splat(before))[0];
    return before - query->top;
}

// Replaces the scores with their weights. Integer ones stay floats, and the largest is returned.
INLINE Floats exponentiate(Format format, Pass pass, Span span, const Chunk *chunk, float *scores, Query *query,
                           float decay) {
    const Floats top = splat(query->top), scale = splat(pass == BIASED ? 1 : query->scale);
    Floats totals[2] = {query->total * decay}, peak = splat(1e-30f);
    EACH_OF_CHUNK(token, chain) {
        const Floats score = load(scores + token);
        const Floats exponent = (is_integer(format) ? score * scale : score) - top;  // Unfused, so none is above 0.
        Floats weight = format == FP32 ? power_of_two(exponent) : rough_power_of_two(exponent);
        totals[chain % 2] += weight;
        if (!is_integer(format)) {
            store_operands(format, scores, token, weight);
            continue;
        }
        // The weights take on the values' scales, which differ along the sum.
        weight *= load(chunk->value_scales + token);
        if (pass >= MASKED) weight = choose(lies_outside(span, token), splat(0), weight);
        peak = max_magnitude(peak, weight);
        store(scores + token, weight);
    }
    query->total = totals[0] + totals[1];
    return max_magnitude_lanes(peak);
}

INLINE void round_weights(Format format, QueryTile *tile, int row, Floats peak) {
    float *weights = tile->scores + row * CHUNK;
    const Floats inverse = operand_limit(format) / peak;
    Words sum = {0};
    EACH_OF_CHUNK(token, chain) {
        const Floats rounded = multiply_add(load(weights + token), inverse, splat(ROUNDER));
        store_operands(format, weights, token, rounded);
        sum += (Words)rounded;
    }
    UNROLLED for (int level = 1; level < LANES; level *= 2) sum += (Words)swap_lanes((Floats)sum, level);
    // ROUNDER's bits are all above the sum's.
    tile->offsets[row] = -(int32_t)(sum[0] & 0x3FFFFF) * weight_offset(format);
    tile->gains[row] = peak[0] * (1 / operand_limit(format));
}

// Masking changes no bit of a row that needs none, so the whole tile is masked if any row is.
INLINE void softmax_passes(Format format, Pass pass, int window, const Chunk *chunk, QueryTile *tile, Query *queries,
                           int rows) {
    Span spans[AMX_ROWS];
    Floats peaks[AMX_ROWS];
    for (int row = 0; row < rows; row++) {
        const int newest = queries[row].position - chunk->start;
        spans[row] = (Span){newest - window + 1, newest};
        const float rise = find_top(format, pass, spans[row], chunk, tile->scores + row * CHUNK, queries + row);
        tile->decays[row] = power_of_two(splat(rise))[0];
    }
    for (int row = 0; row < rows; row++)
        peaks[row] =
            exponentiate(format, pass, spans[row], chunk, tile->scores + row * CHUNK, queries + row, tile->decays[row]);
    for (int row = 0; is_integer(format) && row < rows; row++) round_weights(format, tile, row, peaks[row]);
}

// A tile's positions do not fall from row to row.
static NOT_INLINED void softmax(Format format, int window, const Chunk *chunk, QueryTile *tile, Query *queries,
                                int rows) {
    const bool masks =
        queries[0].position < chunk->start + CHUNK - 1 || queries[rows - 1].position - window >= chunk->start;
    if (queries[0].slope) WITH_CACHE_FORMAT(format, softmax_passes, BIASED, window, chunk, tile, queries, rows);
    else if (masks) WITH_CACHE_FORMAT(format, softmax_passes, MASKED, window, chunk, tile, queries, rows);
    else WITH_CACHE_FORMAT(format, softmax_passes, PLAIN, window, chunk, tile, queries, rows);
}
