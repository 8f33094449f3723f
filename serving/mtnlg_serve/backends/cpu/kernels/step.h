// What differs from one forward pass to the next.
#pragma once

#include "pool.h"

#define PAGE 16

// Tokens of one sequence. A decoder's fall in one page of the cache.
typedef struct {
    const int32_t *pages;
    int32_t first_row, position, length;
    int32_t first_wanted, wanted;  // Its part of the step's wanted rows.
    int32_t sequence_length;       // Up to the end of its span.
} Run;

struct Step {
    int64_t rows[2];  // Of all tokens, and of those whose results are wanted.
    const int32_t *ids, *wanted, *segments;
    int32_t *positions;
    Run *runs;
    int64_t run_count;
    int64_t max_tokens, context, vocabulary, segment_count, cache_pages;
};
