// The register tile that all matmuls share.
#pragma once

#include "vector.h"

#define TILE_ROWS (LANES == 16 ? 8 : LANES == 8 ? 6 : 4)
#define TILE_COLUMNS (2 * LANES)
#define PARALLEL_THRESHOLD (1 << 21)  // Multiply-adds. On a busy machine, each OpenMP barrier can cost milliseconds.

// Element (i, j) is at values[i * row + j * column].
typedef struct {
    float *values;
    int64_t row, column;
} Matrix;

INLINE Matrix from(Matrix matrix, int64_t row, int64_t column) {
    return (Matrix){matrix.values + row * matrix.row + column * matrix.column, matrix.row, matrix.column};
}

// As `from`, for a matrix that may be empty, or with `halves` hold bf16.
INLINE Matrix part(Matrix matrix, bool halves, int64_t row, int64_t column) {
    if (matrix.values)
        matrix.values = (float *)((char *)matrix.values + (row * matrix.row + column * matrix.column) * (halves ? 2 : 4));
    return matrix;
}

INLINE Matrix transposed(Matrix matrix) { return (Matrix){matrix.values, matrix.column, matrix.row}; }

// With `paired`, each lane of `a` and `b` holds two bf16 values, and both products are added.
INLINE Floats add_products(bool paired, Floats a, Floats b, Floats sums) {
#if defined(__AVX512BF16__)
    if (paired) return _mm512_dpbf16_ps(sums, (__m512bh)b, (__m512bh)a);
#endif
    return multiply_add(a, b, sums);
}

// c = a b + addend, for one whole tile. Only `a` may have gaps between its columns. `addend` may be empty, or c.
INLINE void multiply_tile(bool paired, Matrix a, Matrix b, int64_t depth, Matrix addend, Matrix c) {
    Floats sums[TILE_ROWS][2] = {0};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
        const Floats left = load(b.values + k * b.row), right = load(b.values + k * b.row + LANES);
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            const Floats factor = (Floats)splat_word(a.values + i * a.row + k * a.column);
            sums[i][0] = add_products(paired, factor, left, sums[i][0]);
            sums[i][1] = add_products(paired, factor, right, sums[i][1]);
        }
    }
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            if (addend.values) sums[i][half] += load(addend.values + i * addend.row + half * LANES);
            store(c.values + i * c.row + half * LANES, sums[i][half]);
        }
    }
}

typedef float Four __attribute__((vector_size(16), aligned(4)));

INLINE void transpose_four(const float *source, int64_t stride, float *target) {
    Four r[4];
    UNROLLED for (int j = 0; j < 4; j++) r[j] = *(const Four *)(source + j * stride);
#if defined(__SSE2__)
    _MM_TRANSPOSE4_PS(r[0], r[1], r[2], r[3]);
    UNROLLED for (int k = 0; k < 4; k++) *(Four *)(target + k * TILE_COLUMNS) = r[k];
#else
    UNROLLED for (int k = 0; k < 4; k++) *(Four *)(target + k * TILE_COLUMNS) = (Four){r[0][k], r[1][k], r[2][k], r[3][k]};
#endif
}

// Lays [depth, columns] out as panels of [depth, TILE_COLUMNS], the last filled up with zeros.
static inline void pack_panels(Matrix b, int64_t depth, int64_t columns, float *panels) {
    const int64_t whole = columns / TILE_COLUMNS * TILE_COLUMNS;
    int64_t done = depth;
    if (b.column == 1) {
        for (int64_t k = 0; k < depth; k++) {
            for (int64_t j = 0; j < whole; j += TILE_COLUMNS) {
                prefetch(from(b, k + 4, j).values);
                memcpy(panels + j * depth + k * TILE_COLUMNS, from(b, k, j).values, sizeof(float[TILE_COLUMNS]));
            }
        }
    } else {
        done = b.row == 1 ? depth / 4 * 4 : 0;
        for (int64_t j = 0; j < whole; j += 4) {
            float *target = panels + j / TILE_COLUMNS * TILE_COLUMNS * depth + j % TILE_COLUMNS;
            for (int64_t k = 0; k < done; k += 4) {
                prefetch(from(b, k & ~15, j + 4 + (k >> 2 & 3)).values);
                transpose_four(from(b, k, j).values, b.column, target + k * TILE_COLUMNS);
            }
        }
    }
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
        for (int64_t k = j < whole ? done : 0; k < depth; k++)
            for (int64_t lane = 0; lane < TILE_COLUMNS; lane++)
                panels[j * depth + k * TILE_COLUMNS + lane] = j + lane < columns ? *from(b, k, j + lane).values : 0;
}
