// Prefetches an encoder's next attention head, whose rows the matmuls before have mostly pushed out of this core's
// caches. They are fetched a little at a time from the inner loops, where the wait costs nothing.
#pragma once

#include "attention.h"

#define MAX_PREFETCHES 2560
typedef struct {
    const float **next, **last;
    int64_t floats;  // For each address: one cache line, or two where a short sequence leaves less time.
} Prefetcher;

// It has no branch, which would make GCC copy a tile's sums.
INLINE void fetch_some(Prefetcher *fetch) {
    prefetch_far(*fetch->next), prefetch_far(*fetch->next + fetch->floats - 16);
    fetch->next += fetch->next < fetch->last;
}

INLINE void list_rows(Prefetcher *fetch, const Rows *rows, int64_t first, int64_t count, int64_t column,
                      int64_t width) {
    const int64_t room = (MAX_PREFETCHES - 1 - (fetch->last - fetch->next)) / divide_up(width, fetch->floats);
    for (int64_t row = first; row < first + smaller(count, room); row++)
        for (int64_t start = 0; start < width; start += fetch->floats)
            *++fetch->last = row_of(rows, row) + column + start;
}

INLINE Prefetcher plan_fetch(const Attention *attention, const Run *run, int64_t head_index, const float **list) {
    const int64_t size = attention->head_size;
    Prefetcher fetch = {list, list, run->sequence_length < 96 ? 32 : 16};
    list[0] = attention->qkv.values;
    for (int part = 1; part < 3; part++)
        list_rows(&fetch, &attention->qkv, run->first_row - run->position, run->sequence_length,
                  (part * attention->heads + head_index) * size, size);
    if (attention->selected && run->num_selected < run->length) return fetch;
    list_rows(&fetch, &attention->qkv, run->first_row, run->length, head_index * size, size);
    list_rows(&fetch, &attention->output, run->first_row, run->length, head_index * size, size);
    return fetch;
}
