// c = a b + addend in fp32. Each element is summed in one order, whatever its place and the number of threads.
#include <omp.h>

#include "tile.h"

#define DEPTH 256                   // A tile's rows of a then stay in the L1 cache,
#define COLUMNS 192                 // a block of b in L2,
#define ROWS (TILE_ROWS * 344)      // and a block of a in L3.
#define SCRATCH (DEPTH * (ROWS + COLUMNS))

EXPORT int64_t product_scratch(void) { return SCRATCH; }

// Each TILE_ROWS rows go together, in whichever order needs no transposing.
static void pack_rows(Matrix a, int64_t rows, int64_t depth, float *packed) {
    const int64_t whole = rows / TILE_ROWS * TILE_ROWS, run = 16 * TILE_ROWS;
    if (whole < rows) memset(packed + whole * DEPTH, 0, sizeof(float[TILE_ROWS * DEPTH]));
    if (a.column == 1) {
        for (int64_t i = 0; i < rows; i++) {
            prefetch_bytes(from(a, i + 2, 0).values, depth * sizeof(float));
            memcpy(packed + i * DEPTH, from(a, i, 0).values, depth * sizeof(float));
        }
        return;
    }
    for (int64_t first = 0; first < whole; first += run) {
        for (int64_t k = 0; k < depth; k++) {
            prefetch_bytes(from(a, first, k + 6).values, run * sizeof(float));
            for (int64_t i = first; i < smaller(first + run, whole); i += TILE_ROWS)
                memcpy(packed + i * DEPTH + k * TILE_ROWS, from(a, i, k).values, sizeof(float[TILE_ROWS]));
        }
    }
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = whole; i < rows; i++) packed[whole * DEPTH + k * TILE_ROWS + i - whole] = *from(a, i, k).values;
}

static __attribute__((noinline)) void whole_tile(bool by_row, float *a, float *b, int64_t depth, float *addend,
                                                 int64_t addend_row, float *c, int64_t c_row) {
    const Matrix panel = {b, TILE_COLUMNS, 1}, added = {addend, addend_row, 1}, result = {c, c_row, 1};
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        prefetch(c + i * c_row);
        prefetch(c + i * c_row + TILE_COLUMNS - 1);
    }
    if (by_row) multiply_tile((Matrix){a, DEPTH, 1}, panel, depth, added, result);
    else multiply_tile((Matrix){a, 1, TILE_ROWS}, panel, depth, added, result);
}

static void multiply_block(bool by_row, float *a, float *b, int64_t rows, int64_t depth, int64_t columns, Matrix addend,
                           Matrix c) {
    for (int64_t i = 0; i < rows; i += TILE_ROWS) {
        for (int64_t j = 0; j < columns; j += TILE_COLUMNS) {
            float *left = a + i * DEPTH, *right = b + j * depth;
            float *added = addend.values ? from(addend, i, j).values : NULL, *result = from(c, i, j).values;
            const int64_t share = TILE_ROWS * DEPTH * TILE_COLUMNS / COLUMNS;  // Of the next rows of a.
            prefetch_bytes(left + TILE_ROWS * DEPTH + j / TILE_COLUMNS * share, share * sizeof(float));
            if (i + TILE_ROWS <= rows && j + TILE_COLUMNS <= columns) {
                whole_tile(by_row, left, right, depth, added, addend.row, result, c.row);
                continue;
            }
            float edge[TILE_ROWS][TILE_COLUMNS];
            whole_tile(by_row, left, right, depth, NULL, 0, edge[0], TILE_COLUMNS);
            for (int64_t y = 0; y < smaller(TILE_ROWS, rows - i); y++)
                for (int64_t x = 0; x < smaller(TILE_COLUMNS, columns - j); x++)
                    result[y * c.row + x] = added ? edge[y][x] + added[y * addend.row + x] : edge[y][x];
        }
    }
}

static void multiply(Matrix a, Matrix b, int64_t rows, int64_t depth, int64_t columns, Matrix addend, Matrix c,
                     float *scratch) {
    float *packed_a = scratch, *packed_b = scratch + DEPTH * ROWS;
    const int64_t stride = divide_up(depth, divide_up(depth, DEPTH));
    for (int64_t i = 0; i < rows; i += ROWS) {
        for (int64_t k = 0; k < depth; k += stride) {
            const int64_t height = smaller(ROWS, rows - i), deep = smaller(stride, depth - k);
            pack_rows(from(a, i, k), height, deep, packed_a);
            for (int64_t j = 0; j < columns; j += COLUMNS) {
                const int64_t width = smaller(COLUMNS, columns - j);
                const Matrix block = from(c, i, j), added = k ? block : addend.values ? from(addend, i, j) : addend;
                pack_panels(from(b, k, j), deep, width, packed_b);
                multiply_block(a.column == 1, packed_a, packed_b, height, deep, width, added, block);
            }
        }
    }
}

// How many ways to divide the rows, so that a thread has the least to pack.
static int row_parts(int threads, int64_t rows, int64_t columns) {
    int best = 1;
    for (int parts = 2; parts <= threads; parts++)
        if (threads % parts == 0 && rows * threads / parts + columns * parts < rows * threads / best + columns * best)
            best = parts;
    return best;
}

// `a` has a stride of 1 in some direction. `addend` is NULL, c, or with a row stride of 0 a bias.
EXPORT void product(const Matrix *a, const Matrix *b, const Matrix *addend, const Matrix *c, int64_t rows, int64_t depth,
                    int64_t columns, float *scratch, int64_t threads) {
#pragma omp parallel num_threads(threads)
    {
        const int thread = omp_get_thread_num(), down = row_parts(omp_get_num_threads(), rows, columns);
        const int64_t height = round_up(divide_up(rows, down), TILE_ROWS), i = thread % down * height;
        const int64_t width = round_up(divide_up(columns, omp_get_num_threads() / down), TILE_COLUMNS);
        const int64_t j = thread / down * width;
        if (i < rows && j < columns)
            multiply(from(*a, i, 0), from(*b, 0, j), smaller(height, rows - i), depth, smaller(width, columns - j),
                     addend ? from(*addend, i, j) : (Matrix){0}, from(*c, i, j), scratch + thread * SCRATCH);
    }
}
