// The register tile behind every matmul: linear layers of each format, attention scores and attention outputs.
// Each sum takes its terms in order, whatever the tile's shape, so a row's result never depends on other rows.
#pragma once

#include "formats.h"

#define TILE_ROWS (LANES > 4 ? 6 : 4)
#define MAX_VECTORS (LANES == 16 ? 4 : 8)

// Few rows leave registers for more columns, which hides the latency of the sums.
INLINE int tile_vectors(int rows) { return LANES == 16 ? 4 : rows == 1 ? 8 : rows == 2 ? 4 : 2; }

typedef struct {
    Floats sums[TILE_ROWS][MAX_VECTORS];  // They hold integers' bits for the integer formats.
} Tile;

#define EACH_OF(rows, vectors, row, vector)                                                                            \
    UNROLLED for (int row = 0; row < (rows); row++) UNROLLED for (int vector = 0; vector < (vectors); vector++)
#define EACH_SUM(rows, row, vector) EACH_OF(rows, tile_vectors(rows), row, vector)

// Calls `function` with the row count as a constant, which keeps the tile in registers.
#define WITH_ROWS(rows, function, ...)                                                                                 \
    ((rows) == TILE_ROWS       ? function(TILE_ROWS, __VA_ARGS__)                                                      \
     : (rows) == TILE_ROWS - 1 ? function(TILE_ROWS - 1, __VA_ARGS__)                                                  \
     : (rows) == 1             ? function(1, __VA_ARGS__)                                                              \
     : (rows) == 2             ? function(2, __VA_ARGS__)                                                              \
     : (rows) == 3             ? function(3, __VA_ARGS__)                                                              \
                               : function(4, __VA_ARGS__))

// The size of the next tile. The last ones are evened out: 16 rows go as 6, 5 and 5.
INLINE int next_tile_rows(int left) {
    if (left > TILE_ROWS * (TILE_ROWS - 1)) return TILE_ROWS;
    unsigned tiles = (left + TILE_ROWS - 1) / TILE_ROWS;
    return (left + tiles - 1) / tiles;
}

INLINE Ints int4_levels(Words codes) {
    static const uint8_t levels[] = {INT4_LEVELS, INT4_LEVELS, INT4_LEVELS, INT4_LEVELS};
#if LANES > 4
    return (Ints)INTRINSIC(shuffle_epi8)((NativeInts)load(levels), (NativeInts)codes);
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vqtbl1q_u8(vld1q_u8(levels), (uint8x16_t)codes);
#else
    Ints found;
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        found[lane] = levels[codes[lane] & 15] | levels[codes[lane] >> 16] << 16;
    return found;
#endif
}

INLINE Ints part_of(Format format, Words words, int part) {
#if defined(__ARM_FEATURE_DOTPROD)
    if (weight_bits(format) == 8) return (Ints)(words ^ 0x80808080);
#endif
    if (parts_of(format) == 1) return (Ints)words;
    if (format == BF16) return (Ints)(part ? words & 0xFFFF0000 : words << 16);
#if LANES == 8
    if (format == KV_INT8 && part) return (Ints)_mm256_srli_epi16((__m256i)words, 8);
#endif
    uint32_t mask = ((1u << weight_bits(format)) - 1) * (input_bits(format) == 8 ? 0x01010101 : 0x00010001);
    words = words >> part * weight_bits(format) & mask;
    return format == INT4 ? int4_levels(words) : (Ints)words;
}

// Assembly, because compilers copy or reorder these sums and then run out of registers.
INLINE Floats dot(Format format, Floats sum, Ints weights, Ints inputs) {
    if (input_bits(format) == 32) return multiply_add((Floats)weights, (Floats)inputs, sum);
#if defined(EMULATE_AMX)  // It must run without vdpbf16ps.
    if (format == BF16) {
        sum = multiply_add((Floats)(weights & ~0xFFFF), (Floats)(inputs & ~0xFFFF), sum);
        return multiply_add((Floats)((Words)weights << 16), (Floats)((Words)inputs << 16), sum);
    }
#endif
#if LANES == 16
    if (format == BF16) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    else if (format == INT16) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    else __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
#elif LANES == 8
    Ints pairs;
    if (has_short_sums(format))
        __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(weights), "x"(inputs));
    else __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(weights), "x"(inputs));
    return sum;
#elif defined(__SSE2__)
    return (Floats)((Ints)sum + (Ints)_mm_madd_epi16((__m128i)weights, (__m128i)inputs));
#else
#if defined(__ARM_FEATURE_DOTPROD)
    if (format != INT16) return (Floats)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
#endif
    Ints low = ((Ints)((Words)weights << 16) >> 16) * ((Ints)((Words)inputs << 16) >> 16);
    return (Floats)((Ints)sum + low + (weights >> 16) * (inputs >> 16));
#endif
}

// Each sum is loaded by itself. Copies of one register would cost arithmetic slots, and GCC keeps making them.
INLINE Floats first_sum(const int32_t *word) {
#if LANES > 4
    Floats sum;
    __asm__ volatile("vpbroadcastd %1, %0" : "=v"(sum) : "m"(*word));
    return sum;
#else
    return (Floats)splat_word(word);
#endif
}

INLINE Floats zero_sum(void) {
    static const int32_t zero;
    return first_sum(&zero);
}

// Takes a sum out of the tile. Without the empty assembly, GCC keeps a second copy of each all through the loop.
INLINE Floats take_sum(Floats sum) {
#if LANES > 4
    __asm__("" : "+v"(sum));
#endif
    return sum;
}

// Adds one word of weights, at `offset` bytes from each of `columns`, times each row's inputs.
INLINE void multiply_vectors(int rows, int vectors, Format format, Tile *tile, const uint8_t *const columns[],
                             int64_t offset, const uint32_t *inputs, int64_t input_stride) {
    UNROLLED for (int part = 0; part < parts_of(format); part++) {
        Ints weights[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < vectors; vector++)
            weights[vector] = part_of(format, (Words)load(columns[vector] + offset), part);
        EACH_OF(rows, vectors, row, vector) {
            Ints input = splat_word(inputs + row * input_stride + part);
            tile->sums[row][vector] = dot(format, tile->sums[row][vector], weights[vector], input);
        }
    }
}

INLINE void multiply_word(int rows, Format format, Tile *tile, const uint8_t *const columns[], int64_t offset,
                          const uint32_t *inputs, int64_t input_stride) {
    multiply_vectors(rows, tile_vectors(rows), format, tile, columns, offset, inputs, input_stride);
}
