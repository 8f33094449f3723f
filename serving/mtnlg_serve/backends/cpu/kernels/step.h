// What differs from one forward pass to the next.
#pragma once

#include "pool.h"

#define PAGE 16

// Tokens of one sequence that fall in one page of the cache.
typedef struct {
    const int32_t *pages;
    int32_t first_row, position, length;
    bool wanted;  // Whether any of its rows is.
} Run;

struct Step {
    int64_t rows[2];  // Of all tokens, and of those whose logits are wanted.
    const int32_t *ids, *wanted;
    int32_t *positions;
    Run *runs;
    int64_t run_count;
    int64_t max_tokens, context, vocabulary, cache_pages;
};
