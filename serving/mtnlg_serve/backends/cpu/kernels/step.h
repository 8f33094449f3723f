// What differs from one forward pass to the next.
#pragma once

#include "pool.h"

#define KV_BLOCK_SIZE 16

// Consecutive tokens of one sequence. A decoder's all fall in one KV block.
typedef struct {
    const int32_t *block_table;
    int32_t first_row, position, length;
    int32_t first_selected, num_selected;  // Its part of the step's selected rows.
    int32_t sequence_length;               // Up to the last token that this step schedules.
} Run;

struct Step {
    int64_t rows[2];  // All tokens, and the selected ones: those that need logits, or an encoder's final states.
    const int32_t *ids, *selected_rows, *segments;
    int32_t *positions;
    int32_t *sequence_lengths;  // Of each token's sequence, with the tokens that later steps will prefill.
    Run *runs;
    int64_t run_count;
    int64_t max_tokens, context, vocabulary, segment_count, num_blocks;
    int64_t cache_groups, full_groups, window;  // As in kv_cache.py's CacheLayout.
};
