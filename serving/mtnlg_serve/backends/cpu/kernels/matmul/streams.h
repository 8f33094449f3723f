// How the weights are prefetched. None of this changes a result's bits.
#pragma once

#include "formats.h"

// How many strips a thread reads at once while memory is the limit; up to 8. A core of a Xeon or of Zen 3 reads four
// streams a sixth to a quarter faster than one. Zen 5, which runs `avx512bf16`, reads one the fastest.
#if !defined(STREAMS)
#if LANES == 4 || (defined(__AVX512BF16__) && !defined(WITH_AMX))
#define STREAMS 1
#else
#define STREAMS 4
#endif
#endif

// With more rows a register tile has no time to spare for going round the streams, so it reads one.
#define STREAMED_TILE_ROWS (LANES == 8 ? 6 : 3)

// The prefetch distance in each stream. A panel of inputs meets about 16 kB of a strip.
#if !defined(PANELS_AHEAD)
#define PANELS_AHEAD 1
#endif

// Neighbouring strips that a thread multiplies together, a panel of each in turn.
typedef struct {
    const uint8_t *weights;
    int64_t bytes;  // Of each.
    int count;
} Strips;

// It goes round some streams that lie `gap` bytes apart, and takes `step` bytes of one at a time.
typedef struct {
    uintptr_t address, step, gap;
    uintptr_t limit, back;    // An address from `limit` on lies beyond the last stream, and goes `back` to the first.
    uintptr_t start, length;  // Of the first stream.
} Lookahead;

INLINE Lookahead lookahead_at(const uint8_t *first, uintptr_t length, uintptr_t step, uintptr_t gap, int streams) {
    const uintptr_t start = (uintptr_t)first;
    return (Lookahead){start, step, gap, start + streams * gap, streams * gap - step, start, length};
}

// `streamed` is a constant, and false where there is known to be one stream.
INLINE void advance(bool streamed, Lookahead *ahead) {
    ahead->address += streamed ? ahead->gap : ahead->step;
    if (streamed && ahead->address >= ahead->limit) ahead->address -= ahead->back;
}

// More than one panel would not fit in the L1 cache.
INLINE void prefetch_weights(bool streamed, uintptr_t address) {
    if (streamed || PANELS_AHEAD > 1) prefetch_far((const void *)address);
    else prefetch((const void *)address);
}

INLINE void look_ahead(bool streamed, Lookahead *ahead) {
    prefetch_weights(streamed, ahead->address);
    if (ahead->step > 64) prefetch_weights(streamed, ahead->address + 64);
    if (ahead->step > 128) {
        prefetch_weights(streamed, ahead->address + 128);
        prefetch_weights(streamed, ahead->address + 192);
        if (ahead->step > 256) prefetch_weights(streamed, ahead->address + 256);
    }
    advance(streamed, ahead);
}

// What to prefetch during the panel that starts `done` bytes into `strips`. `next` are the strips that follow them.
INLINE Lookahead lookahead_from(Format format, Strips strips, int64_t done, Strips next, uintptr_t step) {
    const int64_t panel_bytes = strip_bytes(format, panel_inputs(format));
    int64_t offset = done + PANELS_AHEAD * panel_bytes;
    if (offset >= strips.bytes) offset = (offset - strips.bytes) / panel_bytes * panel_bytes, strips = next;
    const int64_t length = smaller(panel_bytes, strips.bytes - offset);
    return lookahead_at(strips.weights + offset, length, step, strips.bytes, strips.count);
}

// A short panel, or a few strips, leave some of a lookahead undone. The hardware makes up for that only in one stream.
INLINE void complete(Lookahead *ahead) {
    for (uintptr_t offset = (ahead->address - ahead->start) % ahead->gap; offset < ahead->length; offset += 64)
        for (uintptr_t address = ahead->start + offset; address < ahead->limit; address += ahead->gap)
            prefetch_weights(true, address);
}
