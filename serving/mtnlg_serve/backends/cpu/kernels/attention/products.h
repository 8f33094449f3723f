// Causal attention's two matmuls, for one tile of queries and one chunk of the context: in registers, or on AMX.
#pragma once

#include "cache.h"
#include "tile.h"

// The tokens whose keys and values stay in the L1 cache while all of a task's queries pass. Chunks start at multiples
// of this position, so that a query's sums are grouped alike in any batch.
#define CHUNK 128
#define CHUNK_BLOCKS (CHUNK / KV_BLOCK_SIZE)
#define MAX_QUERIES 192  // That pass over a chunk together.
#define QUERY_WORDS 32
#define NOT_INLINED __attribute__((noinline))

// QUERY_WORDS words of every query. The constant stride saves a tile an address register for each row.
typedef uint32_t QueryPanel[MAX_QUERIES + AMX_ROWS][QUERY_WORDS];

INLINE uint32_t *query_word(uint32_t *query, uint64_t word) {
    return query + word / QUERY_WORDS * (sizeof(QueryPanel) / 4) + word % QUERY_WORDS;
}

typedef struct {
    _Alignas(64) float key_scales[CHUNK], value_scales[CHUNK];  // Of an integer cache.
    const uint8_t *keys[CHUNK_BLOCKS];   // A block that the task does not read repeats one that it does.
    const uint8_t *later[CHUNK_BLOCKS];  // What to prefetch while reading each.
    int64_t size;                        // The features of a cached head.
    int32_t start;
    uint8_t *gathered;  // For AMX: the values of its first blocks, end to end.
    int gathered_blocks;
} Chunk;

// Queries of one run that are multiplied together, with the blocks of the chunk that they attend to.
typedef struct {
    uint32_t *queries;
    float *outputs;
    float *scores;  // [row][CHUNK]. Softmax replaces them with its weights, in the format's width.
    int64_t output_stride;
    int first_block, end_block;
    // An output becomes output x decay + (weights . values + offset) x gain. The last two are for integers.
    float decays[AMX_ROWS], gains[AMX_ROWS];
    int32_t offsets[AMX_ROWS];
} QueryTile;

INLINE void add_to_output(Format format, const QueryTile *tile, int row, int64_t start, const Floats *sums, int count) {
    float *output = tile->outputs + row * tile->output_stride + start;
    const Floats decay = splat(tile->decays[row]), gain = splat(tile->gains[row]);
    const Words offset = (Words)splat_word(&tile->offsets[row]);
    UNROLLED for (int vector = 0; vector < count; vector++) {
        Floats sum = take_sum(sums[vector]);
        if (format == KV_INT8) sum = (Floats)((Words)sum + offset);
        if (is_integer(format)) sum = to_floats((Ints)sum) * gain;
        store(output + vector * LANES, multiply_add(load(output + vector * LANES), decay, sum));
    }
}

// Goes round the blocks that come a chunk later, a few cache lines of each in turn: memory serves several streams
// faster than one.
typedef struct {
    const uint8_t *const *block, *const *first, *const *end;
    int64_t offset;
} KvLookahead;

INLINE KvLookahead kv_lookahead(const Chunk *chunk, const QueryTile *tile, int64_t offset) {
    const uint8_t *const *first = chunk->later + tile->first_block;
    return (KvLookahead){first, first, chunk->later + tile->end_block, offset};
}

// As many bytes as a tile of `rows` reads for one word.
INLINE void prefetch_kv(int rows, KvLookahead *ahead) {
    const int bytes = tile_vectors(rows) * sizeof(Floats);
    UNROLLED for (int line = 0; line < bytes; line += 64) prefetch_far(*ahead->block + ahead->offset + line);
    if (++ahead->block == ahead->end) ahead->block = ahead->first, ahead->offset += bytes;
}

INLINE void score_tile(int rows, Format format, bool prefetches, const Chunk *chunk, const QueryTile *tile) {
    const int64_t words = chunk->size / weights_per_word(format), panel_words = QUERY_WORDS / parts_of(format);
    const int width = tile_vectors(rows) * LANES, end = tile->end_block * KV_BLOCK_SIZE;
    KvLookahead ahead = kv_lookahead(chunk, tile, 0);
    for (int start = tile->first_block * KV_BLOCK_SIZE / width * width; start < end; start += width) {
        const uint8_t *columns[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) {
            const unsigned token = start + vector * LANES;
            columns[vector] = chunk->keys[token / KV_BLOCK_SIZE] + token % KV_BLOCK_SIZE * 4;
        }
        Tile sums;
        EACH_SUM(rows, row, vector) sums.sums[row][vector] = zero_sum();
        int64_t word = 0;
        NOT_UNROLLED do {
            const uint32_t *queries = query_word(tile->queries, word * parts_of(format));
            const int64_t last = smaller(word + panel_words, words);
            NOT_UNROLLED do {
                if (prefetches) prefetch_kv(rows, &ahead);
                multiply_word(rows, format, &sums, columns, word * KV_BLOCK_SIZE * 4, queries, QUERY_WORDS);
                queries += parts_of(format);
            } while (++word < last);
        } while (word < words);
        float *scores = tile->scores + start;
        EACH_SUM(rows, row, vector) store(scores + row * CHUNK + vector * LANES, take_sum(sums.sums[row][vector]));
    }
}

INLINE void value_tile(int rows, Format format, bool prefetches, const Chunk *chunk, const QueryTile *tile) {
    const int64_t size = chunk->size, words = KV_BLOCK_SIZE / weights_per_word(format);
    const int64_t bytes = block_bytes(format, size);
    const uint32_t *weights = (const uint32_t *)tile->scores;
    KvLookahead ahead = kv_lookahead(chunk, tile, bytes);
    for (int64_t start = 0; start < size; start += tile_vectors(rows) * LANES) {
        Tile sums;
        EACH_SUM(rows, row, vector) sums.sums[row][vector] = zero_sum();
        int64_t block = tile->first_block;
        NOT_UNROLLED do {
            const uint8_t *columns[MAX_VECTORS];
            // Columns past the head's end go to the outputs' padding. A block ends in spare bytes for them to read.
            UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++)
                columns[vector] = chunk->keys[block] + bytes + (start + vector * LANES) * 4;
            NOT_UNROLLED for (int64_t word = 0; word < words; word++) {
                if (prefetches) prefetch_kv(rows, &ahead);
                multiply_word(rows, format, &sums, columns, word * size * 4,
                              weights + (block * words + word) * parts_of(format), CHUNK);
            }
        } while (++block < tile->end_block);
        UNROLLED for (int row = 0; row < rows; row++)
            add_to_output(format, tile, row, start, sums.sums[row], tile_vectors(rows));
    }
}

// The common tiles get a copy with no prefetching. The others always prefetch, so that no loop has to test for it.
#define IN_REGISTERS(format, function, rows, prefetches, ...)                                                          \
    (on_amx(format)                           ? (void)0                                                                \
     : (prefetches) || (rows) < TILE_ROWS - 1 ? WITH_ROWS(rows, function, format, true, __VA_ARGS__)                   \
     : (rows) == TILE_ROWS                    ? function(TILE_ROWS, format, false, __VA_ARGS__)                        \
                                              : function(TILE_ROWS - 1, format, false, __VA_ARGS__))

// These two are not inlined: inside their caller, GCC runs out of registers for the loops' addresses.
static NOT_INLINED void multiply_keys(Format format, int rows, bool prefetches, const Chunk *chunk,
                                      const QueryTile *tile) {
    WITH_CACHE_FORMAT(format, IN_REGISTERS, score_tile, rows, prefetches, chunk, tile);
}

static NOT_INLINED void multiply_values(Format format, int rows, bool prefetches, const Chunk *chunk,
                                        const QueryTile *tile) {
    WITH_CACHE_FORMAT(format, IN_REGISTERS, value_tile, rows, prefetches, chunk, tile);
}

#if defined(WITH_AMX)
#define AMX_PRODUCT(format, sums, inputs, weights)                                                                     \
    do {                                                                                                               \
        if ((format) == KV_INT8) AMX_INT8(sums, inputs, weights);                                                      \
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
        for (int64_t word = 0; word < chunk->size / weights_per_word(format); word += 16) {
            const uint8_t *const *keys = chunk->keys + block;
            AMX_LOAD(4, query_word(tile->queries, word), QUERY_WORDS * 4);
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
    const int64_t size = chunk->size, block_words = KV_BLOCK_SIZE / weights_per_word(format);
    const int64_t first_word = tile->first_block * block_words / 16 * 16;
    Floats sums[AMX_ROWS][4];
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
        AMX_STORE(0, sums[0], sizeof sums[0]); AMX_STORE(1, sums[0] + 1, sizeof sums[0]);
        AMX_STORE(2, sums[0] + 2, sizeof sums[0]); AMX_STORE(3, sums[0] + 3, sizeof sums[0]);
        for (int row = 0; row < rows; row++) add_to_output(format, tile, row, start, sums[row], 4);
    }
}
#endif
