// The matmuls of attention.c, on fp32 operands that are filled up with zeros to whole tiles.
//
// Where `words` is given, they run on AMX: a right operand must then have been rounded to bf16 by `as_right` or
// `as_panels`, and the left one is rounded into `words`, a block of rows at a time.
#pragma once

#include "amx_matmul.h"
#include "tile.h"

#define BLOCK (LANES == 8 ? 48 : 32)  // A multiple of both sides of a tile.

#if defined(WITH_AMX)
INLINE bool on_amx(const float *words) { return words; }
INLINE Grid grid_of(Matrix matrix) { return (Grid){matrix.values, matrix.row}; }

static void multiply_with_amx(float *words, Matrix a, Matrix b, int64_t panel, int64_t rows, int64_t depth,
                              int64_t columns, bool add, Matrix c) {
    const Grid left = {words, (divide_up(depth, AMX_BLOCK) | 1) * LANES};  // Its rows then share no cache set.
    for (int64_t i = 0; i < rows; i += AMX_BLOCK) {
        if (a.column == 1) amx_pack(DEPTH_ACROSS, false, grid_of(from(a, i, 0)), AMX_BLOCK, depth, left);
        else amx_pack(DEPTH_DOWN, true, grid_of(transposed(from(a, i, 0))), depth, AMX_BLOCK, left);
        for (int64_t j = 0; j < columns; j += AMX_BLOCK)
            amx_multiply_block(left, (Grid){b.values + j / AMX_BLOCK * panel, b.row}, divide_up(depth, 2), add,
                               grid_of(from(c, i, j)));
    }
}
#else
INLINE bool on_amx(const float *words) { return false; }
#endif

// Readies `rows` rows to be a right operand, in place. On AMX each pair of them becomes one.
static void as_right(float *words, Matrix b, int64_t rows) {
#if defined(WITH_AMX)
    if (words) amx_pack(DEPTH_DOWN, false, grid_of(b), rows, b.row, grid_of(b));
#endif
}

INLINE Matrix right_from(float *words, Matrix b, int64_t row) { return from(b, row >> on_amx(words), 0); }

// How many rows of TILE_COLUMNS each of `as_panels`' panels has.
INLINE int64_t panel_depth(float *words, int64_t size) { return on_amx(words) ? round_up(size, BLOCK) / 2 : size; }

// Readies the transpose of `rows` rows of `size` to be a right operand.
static void as_panels(float *words, Matrix b, int64_t rows, int64_t size, float *panels) {
#if defined(WITH_AMX)
    for (int64_t i = 0; words && i < rows; i += AMX_BLOCK)
        amx_pack(DEPTH_ACROSS, true, grid_of(from(b, i, 0)), AMX_BLOCK, size,
                 (Grid){panels + i * panel_depth(words, size), TILE_COLUMNS});
#endif
    if (!on_amx(words)) pack_panels(transposed(b), size, rows, panels);
}

// c = a b, or c += a b. The next TILE_COLUMNS of b lie `panel` floats further on.
static __attribute__((noinline)) void multiply(float *words, Matrix a, Matrix b, int64_t panel, int64_t rows,
                                               int64_t depth, int64_t columns, bool add, Matrix c) {
#if defined(WITH_AMX)
    if (words) return multiply_with_amx(words, a, b, panel, rows, depth, columns, add, c);
#endif
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS, b.values += panel)
        for (int64_t i = 0; i < rows; i += TILE_ROWS)
            multiply_tile(false, from(a, i, 0), b, depth, add ? from(c, i, j) : (Matrix){0}, from(c, i, j));
}
