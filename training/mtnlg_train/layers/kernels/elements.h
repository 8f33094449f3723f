// Vectors from and to fp32 or bf16 memory.
#pragma once

#include "vector.h"

// `count` may be below LANES; the other lanes then read as `rest`.
INLINE Floats read_at(const void *source, int64_t at, int64_t count, bool bf16, float rest) {
    if (count >= LANES) return bf16 ? load_bf16((const uint16_t *)source + at) : load((const float *)source + at);
    Floats padded = {0};
    memcpy(&padded, (const char *)source + at * (bf16 ? 2 : 4), count * (bf16 ? 2 : 4));
    return choose(lane_numbers() < (int32_t)count, bf16 ? load_bf16(&padded) : padded, splat(rest));
}

INLINE void write_at(void *target, int64_t at, int64_t count, bool bf16, Floats values) {
    Floats padded;
    void *place = (char *)target + at * (bf16 ? 2 : 4), *whole = count >= LANES ? place : &padded;
    if (bf16) store_bf16(whole, values);
    else store(whole, values);
    if (count < LANES) memcpy(place, &padded, count * (bf16 ? 2 : 4));
}
