// Causal attention's two matmuls, for one tile of queries and one chunk of the context: in registers, or on AMX.
#pragma once

#include "cache.h"
#include "tile.h"

// The tokens whose keys and values stay in the L1 cache while all of a task's queries pass. Chunks start at multiples
// of this position, so that a query's sums are grouped alike in any batch.
#define CHUNK 128
#define CHUNK_BLOCKS (CHUNK / KV_BLOCK_SIZE)

typedef struct {
    const uint8_t *keys[CHUNK_BLOCKS];   // A block that the task does not read repeats one that it does.
    const uint8_t *later[CHUNK_BLOCKS];  // What to prefetch while reading each.
    int64_t size;                        // The features of a cached head.
    int32_t start;
    uint8_t *gathered;  // For AMX: the values of its first blocks, end to end.
    int gathered_blocks;
} Chunk;

// Queries of one run that are multiplied together, with the blocks of the chunk that they attend to.
typedef struct {
    const uint32_t *queries;
    float *outputs;
    float *scores;  // [row][CHUNK]. Softmax replaces them with its weights, in the format's width.
    int64_t query_stride, output_stride;
    int first_block, end_block;
    // An output becomes output x decay + (weights . values + offset) x gain. The last two are for integers.
    float decays[AMX_ROWS], gains[AMX_ROWS];
    int32_t offsets[AMX_ROWS];
} QueryTile;

INLINE void add_to_output(Format format, const QueryTile *tile, int row, int64_t feature, Floats sum) {
    if (format == INT8) sum = (Floats)((Words)sum + (uint32_t)tile->offsets[row]);
    if (is_integer(format)) sum = to_floats((Ints)sum) * tile->gains[row];
    float *output = tile->outputs + row * tile->output_stride + feature;
    store(output, multiply_add(load(output), splat(tile->decays[row]), sum));
}

INLINE void score_tile(int rows, Format format, bool prefetches, const Chunk *chunk, const QueryTile *tile) {
    const int64_t words = chunk->size / cached_per_word(format), stride = tile->query_stride;
    const int width = tile_vectors(rows) * LANES, end = tile->end_block * KV_BLOCK_SIZE;
    for (int start = tile->first_block * KV_BLOCK_SIZE / width * width; start < end; start += width) {
        const uint8_t *columns[MAX_VECTORS], *later[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) {
            const unsigned token = start + vector * LANES;
            columns[vector] = chunk->keys[token / KV_BLOCK_SIZE] + token % KV_BLOCK_SIZE * 4;
            later[vector] = chunk->later[token / KV_BLOCK_SIZE];
        }
        Tile sums;
        EACH_SUM(rows, row, vector) sums.sums[row][vector] = splat(0);
        const uint32_t *queries = tile->queries;
        for (int64_t word = 0; word < words; word++) {
            if (prefetches)
                UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector += KV_BLOCK_SIZE / LANES)
                    prefetch_far(later[vector] + word * KV_BLOCK_SIZE * 4);
            multiply_word(rows, format, &sums, columns, word * KV_BLOCK_SIZE * 4, queries + word * parts_of(format),
                          stride);
        }
        float *scores = tile->scores + start;
        EACH_SUM(rows, row, vector) store(scores + row * CHUNK + vector * LANES, take_sum(sums.sums[row][vector]));
    }
}

INLINE void value_tile(int rows, Format format, bool prefetches, const Chunk *chunk, const QueryTile *tile) {
    const int64_t size = chunk->size, words = KV_BLOCK_SIZE / cached_per_word(format);
    const int64_t bytes = block_bytes(format, size);
    const uint32_t *weights = (const uint32_t *)tile->scores;
    for (int64_t start = 0; start < size; start += tile_vectors(rows) * LANES) {
        Tile sums;
        EACH_SUM(rows, row, vector) sums.sums[row][vector] = splat(0);
        for (int64_t block = tile->first_block; block < tile->end_block; block++) {
            const uint8_t *columns[MAX_VECTORS], *later = chunk->later[block] + bytes + start * 4;
            UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++)
                columns[vector] = chunk->keys[block] + bytes + smaller(start + vector * LANES, size - LANES) * 4;
            NOT_UNROLLED for (int64_t word = 0; word < words; word++) {
                if (prefetches)
                    UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector += KV_BLOCK_SIZE / LANES)
                        prefetch_far(later + (word * size + vector * LANES) * 4);
                multiply_word(rows, format, &sums, columns, word * size * 4,
                              weights + (block * words + word) * parts_of(format), CHUNK);
            }
        }
        EACH_SUM(rows, row, vector)
            add_to_output(format, tile, row, start + vector * LANES, take_sum(sums.sums[row][vector]));
    }
}

#if defined(WITH_AMX)
#define AMX_PRODUCT(format, sums, inputs, weights)                                                                     \
    do {                                                                                                               \
        if ((format) == INT8) AMX_INT8(sums, inputs, weights);                                                         \
        else AMX_BF16(sums, inputs, weights);                                                                          \
    } while (0)

// An AMX tile of values spans up to 4 blocks, which lie apart in the cache. Those past the queries' own are zeros, so
// that a later token's NaN cannot reach a block that the prefix cache shares.
INLINE void gather_values(Format format, Chunk *chunk, int end_block) {
    const int64_t bytes = scales_offset(format, chunk->size), values = block_bytes(format, chunk->size);
    if (chunk->gathered_blocks == end_block) return;
    for (int block = chunk->gathered_blocks; block < end_block; block++)
        for (int64_t offset = 0; offset < bytes; offset += 64) {
            prefetch_far(chunk->later[block] + offset), prefetch_far(chunk->later[block] + values + offset);
            store(chunk->gathered + block * bytes + offset, load(chunk->keys[block] + values + offset));
        }
    memset(chunk->gathered + end_block * bytes, 0, (round_up(end_block, 4) - end_block) * bytes);
    chunk->gathered_blocks = end_block;
}

// A block's keys are already an AMX tile for each 16 words. Rows past the tile's own are computed and not used.
INLINE void amx_score_tile(Format format, const Chunk *chunk, const QueryTile *tile) {
    for (int block = tile->first_block / 4 * 4; block < tile->end_block; block += 4) {
        AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
        for (int64_t word = 0; word < chunk->size / cached_per_word(format); word += 16) {
            const uint8_t *const *keys = chunk->keys + block;
            AMX_LOAD(4, tile->queries + word, tile->query_stride * 4);
            AMX_LOAD(5, keys[0] + word * 64, 64); AMX_PRODUCT(format, 0, 4, 5);
            AMX_LOAD(6, keys[1] + word * 64, 64); AMX_PRODUCT(format, 1, 4, 6);
            AMX_LOAD(7, keys[2] + word * 64, 64); AMX_PRODUCT(format, 2, 4, 7);
            AMX_LOAD(5, keys[3] + word * 64, 64); AMX_PRODUCT(format, 3, 4, 5);
        }
        float *scores = tile->scores + block * KV_BLOCK_SIZE;
        AMX_STORE(0, scores, CHUNK * 4); AMX_STORE(1, scores + 16, CHUNK * 4);
        AMX_STORE(2, scores + 32, CHUNK * 4); AMX_STORE(3, scores + 48, CHUNK * 4);
    }
}

INLINE void amx_value_tile(int rows, Format format, const Chunk *chunk, const QueryTile *tile) {
    const int64_t size = chunk->size, block_words = KV_BLOCK_SIZE / cached_per_word(format);
    const int64_t first_word = tile->first_block * block_words / 16 * 16;
    float sums[AMX_ROWS][64] __attribute__((aligned(64)));
    for (int64_t start = 0; start < size; start += 64) {
        const bool is_wide = start + 32 < size;  // The size is a multiple of 32.
        AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
        for (int64_t word = first_word; word < tile->end_block * block_words; word += 16) {
            const uint8_t *values = chunk->gathered + (word * size + start) * 4;
            AMX_LOAD(4, tile->scores + word, CHUNK * 4);
            AMX_LOAD(5, values, size * 4); AMX_PRODUCT(format, 0, 4, 5);
            AMX_LOAD(6, values + 64, size * 4); AMX_PRODUCT(format, 1, 4, 6);
            if (!is_wide) continue;
            AMX_LOAD(7, values + 128, size * 4); AMX_PRODUCT(format, 2, 4, 7);
            AMX_LOAD(5, values + 192, size * 4); AMX_PRODUCT(format, 3, 4, 5);
        }
        AMX_STORE(0, sums[0], sizeof sums[0]); AMX_STORE(1, sums[0] + 16, sizeof sums[0]);
        AMX_STORE(2, sums[0] + 32, sizeof sums[0]); AMX_STORE(3, sums[0] + 48, sizeof sums[0]);
        for (int row = 0; row < rows; row++)
            UNROLLED for (int feature = 0; feature < 64; feature += LANES)
                add_to_output(format, tile, row, start + feature, load(sums[row] + feature));
    }
}
#endif
