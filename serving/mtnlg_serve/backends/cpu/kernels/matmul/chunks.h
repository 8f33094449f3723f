// How a matmul's rows are cut into chunks. An expert's rows are pairs: a token with one of its chosen experts.
#pragma once

#include "vector.h"

// A task's rows are a chunk. Their inputs stay in the L2 cache while the weights stream past.
#if defined(WITH_AMX)
#define CHUNK_ROWS 128
#define CHUNK_GRAIN 16  // Only the last chunk ends in a partial AMX tile.
#else
#define CHUNK_ROWS 132
#define CHUNK_GRAIN 1
#endif

// The first row of one of the `chunks` that share `rows` evenly.
INLINE int64_t chunk_start(int64_t rows, int64_t chunks, int64_t chunk) {
    return smaller(rows, divide_up(rows, CHUNK_GRAIN) * chunk / chunks * CHUNK_GRAIN);
}

// Consecutive rows of the sorted pairs, which one expert multiplies. A busy expert has several such chunks.
typedef struct {
    int32_t expert, first_row, rows;
} ExpertChunk;

typedef struct {
    int64_t pairs, count;  // Of this rank's experts.
    ExpertChunk *chunks;
} ExpertChunks;
