// Small bf16 matmuls on AMX, and the layout of their operands: two neighbours in depth make one word.
#pragma once

#include "amx.h"

#if defined(WITH_AMX)
#define AMX_BLOCK (2 * AMX_ROWS)  // Rows, columns and depth all come in whole blocks.

// Rows of floats, or of words.
typedef struct {
    float *values;
    int64_t stride;
} Grid;

INLINE Grid grid_at(Grid grid, int64_t row, int64_t column) {
    return (Grid){grid.values + row * grid.stride + column, grid.stride};
}

// One block of `sums` = `inputs` [row][word] x `weights` [word][column], or with `adds`, +=.
INLINE void amx_multiply_block(Grid inputs, Grid weights, int64_t words, bool adds, Grid sums) {
    float *const upper = sums.values, *const lower = grid_at(sums, AMX_ROWS, 0).values;
    if (adds) {
        AMX_LOAD(0, upper, 4 * sums.stride);
        AMX_LOAD(1, upper + LANES, 4 * sums.stride);
        AMX_LOAD(2, lower, 4 * sums.stride);
        AMX_LOAD(3, lower + LANES, 4 * sums.stride);
    } else amx_zero_sums();
    for (int64_t word = 0; word < words; word += AMX_ROWS) {
        AMX_LOAD(4, grid_at(inputs, 0, word).values, 4 * inputs.stride);
        AMX_LOAD(6, grid_at(weights, word, 0).values, 4 * weights.stride);
        AMX_BF16(0, 4, 6);
        AMX_LOAD(7, grid_at(weights, word, LANES).values, 4 * weights.stride);
        AMX_BF16(1, 4, 7);
        AMX_LOAD(5, grid_at(inputs, AMX_ROWS, word).values, 4 * inputs.stride);
        AMX_BF16(2, 5, 6);
        AMX_BF16(3, 5, 7);
    }
    AMX_STORE(0, upper, 4 * sums.stride);
    AMX_STORE(1, upper + LANES, 4 * sums.stride);
    AMX_STORE(2, lower, 4 * sums.stride);
    AMX_STORE(3, lower + LANES, 4 * sums.stride);
}

// 32 values in bf16, in their order.
INLINE Floats bf16_in_order(Floats first, Floats second) {
#if defined(__AVX512BF16__)
    return (Floats)_mm512_cvtne2ps_pbh(second, first);
#else
    return (Floats)_mm512_inserti64x4(_mm512_castsi256_si512((__m256i)to_bf16(first)), (__m256i)to_bf16(second), 1);
#endif
}

// Each lane of both in bf16, `first` in the word's low half.
INLINE Floats bf16_interleaved(Floats first, Floats second) {
    const Ints order = lane_numbers() * 0x10001 + (LANES << 16);
    return (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)bf16_in_order(first, second));
}

typedef enum { DEPTH_ACROSS, DEPTH_DOWN } Depth;  // Whether a word's two values come from one row, or one column.

// Rounds whole blocks of floats into words. Unless it `transposes` the words, `to` may equal `from`, stride and all.
INLINE void amx_pack(Depth depth, bool transposes, Grid from, int64_t rows, int64_t columns, Grid to) {
    const int down = depth == DEPTH_DOWN ? 2 : 1, across = 3 - down;
    for (int64_t row = 0; row * down < rows; row += LANES)
        for (int64_t column = 0; column * across < columns; column += LANES) {
            Floats square[LANES];
            UNROLLED for (int line = 0; line < LANES; line++) {
                const float *first = grid_at(from, (row + line) * down, column * across).values;
                square[line] = depth == DEPTH_DOWN ? bf16_interleaved(load(first), load(first + from.stride))
                                                   : bf16_in_order(load(first), load(first + LANES));
            }
            if (transposes) transpose(square);
            const Grid target = transposes ? grid_at(to, column, row) : grid_at(to, row, column);
            UNROLLED for (int line = 0; line < LANES; line++) store(grid_at(target, line, 0).values, square[line]);
        }
}
#endif
