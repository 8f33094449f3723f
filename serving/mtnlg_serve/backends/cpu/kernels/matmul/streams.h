// How the weights are prefetched. None of this changes a result's bits.
#pragma once

#include "formats.h"

// How many strips a thread reads at once while memory is the limit; up to 8. A Xeon's core reads four streams about
// a quarter faster than one, and Zen 5's reads them slower. Xeons run `amx` or `avx512`, and Zen runs the others.
#if !defined(STREAMS)
#if defined(WITH_AMX) || (LANES == 16 && !defined(BF16_PAIRS))
#define STREAMS 4
#else
#define STREAMS 1
#endif
#endif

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

// It goes round `streams` streams that lie `gap` bytes apart, and takes `step` bytes of one at a time.
typedef struct {
    uintptr_t address, step, gap, streams, turn;
} Lookahead;

INLINE void advance(Lookahead *ahead) {
    const bool round_ends = STREAMS == 1 || ++ahead->turn == ahead->streams;
    ahead->address += round_ends ? ahead->step - (STREAMS > 1) * (ahead->streams - 1) * ahead->gap : ahead->gap;
    ahead->turn *= !round_ends;
}

// More than one panel would not fit in the L1 cache.
INLINE void prefetch_weights(uintptr_t address) {
    if (STREAMS * PANELS_AHEAD > 1) prefetch_far((const void *)address);
    else prefetch((const void *)address);
}

INLINE void look_ahead(Lookahead *ahead) {
    prefetch_weights(ahead->address);
    if (ahead->step > 64) prefetch_weights(ahead->address + 64);
    if (ahead->step > 128) {
        prefetch_weights(ahead->address + 128);
        prefetch_weights(ahead->address + 192);
        if (ahead->step > 256) prefetch_weights(ahead->address + 256);
    }
    advance(ahead);
}

// What to prefetch during the panel that starts `done` bytes into `strips`. `next` are the strips that follow them.
INLINE Lookahead lookahead_from(Format format, Strips strips, int64_t done, Strips next, uintptr_t step) {
    const int64_t panel_bytes = strip_bytes(format, panel_inputs(format));
    int64_t offset = done + PANELS_AHEAD * panel_bytes;
    if (offset >= strips.bytes) offset = (offset - strips.bytes) / panel_bytes * panel_bytes, strips = next;
    return (Lookahead){(uintptr_t)strips.weights + offset, step, strips.bytes, strips.count};
}
