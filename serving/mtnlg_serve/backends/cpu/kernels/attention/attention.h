// What a decoder's and an encoder's attention share: their arguments, and reading a head from the fused Q, K and V.
#pragma once

#include "formats.h"
#include "step.h"

typedef struct {
    Rows qkv, output;
    int64_t heads, kv_heads, head_size;
    double scale;
    int64_t window;
    int64_t selected;  // Only the selected rows' outputs will be read.
    Rows cos_sin;      // RoPE's table: each token's cosines, then its sines. Its values are NULL without RoPE.
    const float *alibi_slopes;  // For each query head, or NULL.
    int64_t format;    // Of the cache. An encoder has none, and gives that of its weights.
    uint8_t *cache;  // This layer's part of block 0.
    int64_t block_stride;
    int64_t cache_group, cache_groups;  // A block table interleaves the groups' blocks.
    Scratch scratch;
    Rows bias;  // An encoder's relative bias, or NULL values: a row for each head, by query - key + width / 2.
} Attention;

INLINE int64_t padded_head(const Attention *attention) { return round_up(attention->head_size, KV_BLOCK_SIZE); }

INLINE void prefetch_heads(const Attention *attention, const Run *run, int64_t first_head, int64_t heads) {
    for (int token = 0; token < run->length; token++)
        prefetch_bytes(row_of(&attention->qkv, run->first_row + token) + first_head * attention->head_size,
                       heads * attention->head_size * sizeof(float));
}

// Copies head `head` of a row of the fused Q, K and V, with RoPE if asked, and pads it with zeros.
INLINE void copy_head(const Attention *attention, int64_t row, int64_t head, bool apply_rope, float *restrict out) {
    const int64_t size = attention->head_size, half = attention->cos_sin.width / 2;
    const float *source = row_of(&attention->qkv, row) + head * size;
    int64_t done = 0;
    if (apply_rope && attention->cos_sin.values) {
        const float *cosines = row_of(&attention->cos_sin, row), *sines = cosines + half;
        for (; done + LANES <= half; done += LANES) {
            Floats first = load(source + done), second = load(source + half + done);
            store(out + done, first * load(cosines + done) - second * load(sines + done));
            store(out + half + done, second * load(cosines + done) + first * load(sines + done));
        }
        for (; done < half; done++) {
            out[done] = source[done] * cosines[done] - source[half + done] * sines[done];
            out[half + done] = source[half + done] * cosines[done] + source[done] * sines[done];
        }
        done = 2 * half;
    }
    for (; done < padded_head(attention); done = (done / LANES + 1) * LANES) {
        const int64_t start = done / LANES * LANES;
        Floats kept = start < size ? load(source + start) : splat(0);
        if (start < done) kept = choose(lane_numbers() < (int32_t)(done - start), load(out + start), kept);
        store(out + start, choose(lane_numbers() < (int32_t)(size - start), kept, splat(0)));
    }
}
