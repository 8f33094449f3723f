// Packs bf16 operands for the bf16 dot product: two neighbours in depth make one word, which takes a float's place.
#pragma once

#include "amx_matmul.h"
#include "tile.h"

// AMX takes whole blocks, so there the packed rows and depth are filled up with zeros.
#if defined(WITH_AMX)
#define PAIRED_ROWS AMX_BLOCK
#define PAIRED_DEPTH AMX_BLOCK
#else
#define PAIRED_ROWS TILE_ROWS
#define PAIRED_DEPTH 2
#endif

INLINE int64_t paired_words(int64_t depth) { return round_up(depth, PAIRED_DEPTH) / 2; }

#if defined(BF16_PAIRS)
_Static_assert(TILE_COLUMNS == 32 && TILE_ROWS == 8, "A vector of bf16 is one tile wide and four tiles high.");

INLINE uint16_t *half_at(Matrix matrix, int64_t row, int64_t column) {
    return (uint16_t *)matrix.values + row * matrix.row + column * matrix.column;
}

// Up to 32 values, then zeros.
INLINE __m512i load_halves(const uint16_t *source, int64_t count) {
    return _mm512_maskz_loadu_epi16(count >= 32 ? ~0u : count > 0 ? (1u << count) - 1 : 0, source);
}

// 32 words, from 32 columns of rows k and k + 1.
INLINE void pair_rows(Matrix matrix, int64_t k, int64_t depth, int64_t j, int64_t columns, Floats words[2]) {
    const __m512i even = load_halves(half_at(matrix, k, j), PAIRED_DEPTH == 2 || k < depth ? columns - j : 0);
    const __m512i odd = load_halves(half_at(matrix, k + 1, j), k + 1 < depth ? columns - j : 0);
    UNROLLED for (int half = 0; half < 2; half++) {
        const Ints order = (lane_numbers() + 16 * half) * 0x10001 + (32 << 16);
        words[half] = (Floats)_mm512_permutex2var_epi16(even, (__m512i)order, odd);
    }
}

// Four perfect shuffles.
INLINE void transpose_words(Floats rows[16]) {
    const Ints order = (lane_numbers() >> 1) + (lane_numbers() & 1) * 16;
    UNROLLED for (int round = 0; round < 4; round++) {
        Floats mixed[16];
        UNROLLED for (int i = 0; i < 16; i++)
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)(order + i % 2 * 8), rows[i / 2 + 8]);
        UNROLLED for (int i = 0; i < 16; i++) rows[i] = mixed[i];
    }
}

// As pack_panels.
static void pack_paired_panels(Matrix b, int64_t depth, int64_t columns, float *panels) {
    const int64_t words = paired_words(depth);
    if (b.column == 1) {
        for (int64_t k = 0; k < 2 * words; k += 2) {
            for (int64_t j = 0; j < columns; j += TILE_COLUMNS) {
                Floats paired[2];
                prefetch(half_at(b, k + 12, j)), prefetch(half_at(b, k + 13, j));
                pair_rows(b, k, depth, j, columns, paired);
                UNROLLED for (int half = 0; half < 2; half++)
                    store(panels + j * words + k / 2 * TILE_COLUMNS + half * LANES, paired[half]);
            }
        }
        return;
    }
    for (int64_t j = 0; j < round_up(columns, TILE_COLUMNS); j += LANES) {
        float *target = panels + j / TILE_COLUMNS * TILE_COLUMNS * words + j % TILE_COLUMNS;
        for (int64_t k = 0; k < words; k += LANES) {
            Floats square[16];
            UNROLLED for (int i = 0; i < 16; i++) {
                prefetch(half_at(b, 2 * k, j + i + LANES));
                square[i] = (Floats)load_halves(half_at(b, 2 * k, j + i), j + i < columns ? depth - 2 * k : 0);
            }
            transpose_words(square);
            UNROLLED for (int i = 0; i < 16; i++)
                if (k + i < words) store(target + (k + i) * TILE_COLUMNS, square[i]);
        }
    }
}

// As matmul.c's pack_rows, with `pitch` words for each row.
static void pack_paired_rows(Matrix a, int64_t rows, int64_t depth, int64_t pitch, float *packed) {
    if (a.column == 1) {
        for (int64_t i = 0; i < round_up(rows, PAIRED_ROWS); i++) {
            for (int64_t k = 0; k < depth; k += 32) {
                prefetch(half_at(a, i + 3, k));
                store(packed + i * pitch + k / 2, (Floats)load_halves(half_at(a, i, k), i < rows ? depth - k : 0));
            }
        }
        return;
    }
#if defined(WITH_AMX)  // Its tiles need each row's words side by side.
    for (int64_t k = 0; k < depth; k += AMX_BLOCK) {
        for (int64_t i = 0; i < rows; i += AMX_BLOCK) {
            Floats squares[2][16];
            UNROLLED for (int word = 0; word < 16; word++) {
                Floats paired[2];
                UNROLLED for (int half = 0; half < 2; half++) prefetch_far(half_at(a, i, k + AMX_BLOCK + 2 * word + half));
                pair_rows(transposed(a), k + 2 * word, depth, i, rows, paired);
                squares[0][word] = paired[0], squares[1][word] = paired[1];
            }
            NOT_UNROLLED for (int half = 0; half < 2; half++) {
                transpose_words(squares[half]);
                UNROLLED for (int y = 0; y < 16; y++) store(packed + (i + 16 * half + y) * pitch + k / 2, squares[half][y]);
            }
        }
    }
#else
    const int64_t run = 32 * TILE_ROWS;
    for (int64_t first = 0; first < rows; first += run) {
        for (int64_t k = 0; k < depth; k += 2) {
            for (int64_t i = first; i < smaller(first + run, rows); i += 32) {
                Floats paired[2];
                prefetch(half_at(a, i, k + 8)), prefetch(half_at(a, i, k + 9));
                pair_rows(transposed(a), k, depth, i, rows, paired);
                UNROLLED for (int tile = 0; tile < 4; tile++)
                    memcpy(packed + (i + tile * TILE_ROWS) * pitch + k / 2 * TILE_ROWS,
                           (float *)paired + tile * TILE_ROWS, sizeof(float[TILE_ROWS]));
            }
        }
    }
#endif
}
#endif
