// The paged KV cache. For each KV head, a block holds its keys, then its values, both in the words of formats.h:
// keys as [feature word][token], values as [token word][feature]. Each is then a weight matrix to the tile code.
// In the integer formats, each is followed by a scale for each token, and keys are stored rotated.
#pragma once

#include "amx.h"
#include "attention.h"
#include "encode.h"

// Calls `function` with the cache's format as a constant. Only AVX2 and AVX-512 have a multiply for INT16.
#define WITH_CACHE_FORMAT(format, function, ...)                                                                       \
    ((format) == FP32                 ? function(FP32, __VA_ARGS__)                                                    \
     : (format) == KV_INT8            ? function(KV_INT8, __VA_ARGS__)                                                 \
     : (format) == INT16 && USE_INT16 ? function(INT16, __VA_ARGS__)                                                   \
                                      : function(BF16, __VA_ARGS__))
#define USE_INT16 (LANES > 4 && input_bits(BF16) == 32)
#define MAX_INT16_HEAD 256  // With more features, a score could overflow.

// The largest integers. 16-bit ones leave room for a sum of 256 products.
INLINE float cached_limit(Format format) { return format == KV_INT8 ? 127 : 2047; }
INLINE float operand_limit(Format format) { return input_bits(format) == 8 ? 127 : 4095; }

INLINE bool on_amx(Format format) {
#if defined(WITH_AMX)
    return format != FP32;
#else
    return false;
#endif
}

// The features of a cached head. AMX multiplies 16 words of them at a time.
INLINE int64_t cached_size(Format format, int64_t head_size) {
    return round_up(head_size, on_amx(format) ? 16 * weights_per_word(format) : 16);
}

// Where the scales of one head's keys, or values, start in a block; and where they end.
INLINE int64_t scales_offset(Format format, int64_t size) { return KV_BLOCK_SIZE * size * weight_bits(format) / 8; }
INLINE int64_t block_bytes(Format format, int64_t size) {
    return scales_offset(format, size) + is_integer(format) * KV_BLOCK_SIZE * sizeof(float);
}

INLINE int64_t block_at(const Attention *attention, const int32_t *block_table, int64_t index) {
    return block_table[index * attention->cache_groups + attention->cache_group];
}

INLINE uint8_t *keys_of(Format format, const Attention *attention, int64_t block, int64_t kv_head) {
    const int64_t bytes = block_bytes(format, cached_size(format, attention->head_size));
    return attention->cache + block * attention->block_stride + kv_head * 2 * bytes;
}

// Reads a head of Q, K or V. A few channels of Q and K are far larger than the rest, and would take all of an
// integer's range, so both get a Hadamard transform. It is orthonormal here, and so leaves their scores as they were.
INLINE void read_head(Format format, const Attention *attention, int64_t row, int64_t head, bool is_value, float *out) {
    const int64_t size = cached_size(format, attention->head_size);
    copy_head(attention, row, head, !is_value, out);
    for (int64_t feature = padded_head(attention); feature < size; feature += LANES) store(out + feature, splat(0));
    if (!is_integer(format) || is_value || size < STRIP) return;
    for (int64_t end = STRIP; end < size + STRIP; end += STRIP) {
        float *strip = out + smaller(end, size) - STRIP;  // The last may overlap the one before.
        Floats vectors[STRIP_VECTORS];
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) vectors[vector] = load(strip + vector * LANES);
        rotate(vectors);
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++)
            store(strip + vector * LANES, vectors[vector] * 0.125f);
    }
}

// Replaces values with integers up to `limit`, in the low bits of their words, and gives the scale: NaN if any is.
INLINE float round_to_integers(float *values, int64_t count, float limit) {
    Floats peak = splat(1e-30f);
    for (int64_t index = 0; index < count; index += LANES) peak = max_magnitude(peak, load(values + index));
    peak = max_magnitude_lanes(peak);
    const Floats inverse = limit / peak;
    for (int64_t index = 0; index < count; index += LANES)
        store(values + index, multiply_add(load(values + index), inverse, splat(ROUNDER)));
    return peak[0] / limit;
}

// Stores a vector of queries or softmax weights. Integers come as `round_to_integers` leaves them.
INLINE void store_operands(Format format, void *row, int64_t position, Floats values) {
    if (is_integer(format)) store_integers(format, row, position, (Words)values);
    else store_floating(format, row, position, values);
}
