// c = a b + addend, summed in fp32. Each element is summed in one order, whatever its place and the number of threads.
#include <omp.h>

#include "elements.h"
#include "pairs.h"

#define DEPTH (LANES == 16 ? 512 : 256)    // In words. A tile's rows of a then stay in the L1 cache,
#define COLUMNS (LANES == 16 ? 256 : 192)  // a block of b in L2,
#define ROWS (LANES == 16 ? 1024 : 2064)   // and a block of a in L3. Threads share none: that is slower.
#define PITCH (DEPTH + 16)                 // Off a power of two, so that packed rows share no cache set.
#define SCRATCH (PITCH * ROWS + DEPTH * COLUMNS)
#define AHEAD (TILE_ROWS * PITCH * TILE_COLUMNS / COLUMNS)  // The floats of a that each tile prefetches.

// `a` and `b` have a stride of 1 in some direction. `addend` is empty, c, or with a row stride of 0 a bias.
typedef struct {
    Matrix a, b, addend, c;
    Matrix rounded;  // If given, it gets the result in bf16, and c is needed only beyond matmul_depth().
    int64_t rows, depth, columns, paired;  // With `paired`, a and b are bf16.
} Matmul;

EXPORT int64_t matmul_scratch(void) { return SCRATCH; }

// How deep a bf16 matmul goes in one pass; 0 in a build that has none.
EXPORT int64_t matmul_depth(void) {
#if defined(BF16_PAIRS)
    return 2 * DEPTH;
#endif
    return 0;
}

// The part of `whole` that starts at (i, j), and is at most `rows` by `columns`.
INLINE Matmul block_of(Matmul whole, int64_t i, int64_t j, int64_t rows, int64_t columns) {
    return (Matmul){part(whole.a, whole.paired, i, 0), part(whole.b, whole.paired, 0, j),
                     part(whole.addend, false, i, j), part(whole.c, false, i, j), part(whole.rounded, true, i, j),
                     smaller(rows, whole.rows - i), whole.depth, smaller(columns, whole.columns - j), whole.paired};
}

// Each TILE_ROWS rows go together, in whichever order needs no transposing.
static void pack_rows(Matrix a, int64_t rows, int64_t depth, float *packed) {
    const int64_t whole = rows / TILE_ROWS * TILE_ROWS, run = 16 * TILE_ROWS;
    if (whole < rows) memset(packed + whole * PITCH, 0, sizeof(float[TILE_ROWS * PITCH]));
    if (a.column == 1) {
        for (int64_t i = 0; i < rows; i++) {
            prefetch_bytes(from(a, i + 2, 0).values, depth * sizeof(float));
            memcpy(packed + i * PITCH, from(a, i, 0).values, depth * sizeof(float));
        }
        return;
    }
    for (int64_t first = 0; first < whole; first += run) {
        for (int64_t k = 0; k < depth; k++) {
            prefetch_bytes(from(a, first, k + 6).values, run * sizeof(float));
            for (int64_t i = first; i < smaller(first + run, whole); i += TILE_ROWS)
                memcpy(packed + i * PITCH + k * TILE_ROWS, from(a, i, k).values, sizeof(float[TILE_ROWS]));
        }
    }
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = whole; i < rows; i++) packed[whole * PITCH + k * TILE_ROWS + i - whole] = *from(a, i, k).values;
}

static void pack_a(Matmul args, float *packed) {
#if defined(BF16_PAIRS)
    if (args.paired) return pack_paired_rows(args.a, args.rows, args.depth, PITCH, packed);
#endif
    pack_rows(args.a, args.rows, args.depth, packed);
}

static void pack_b(Matmul args, float *panels) {
#if defined(BF16_PAIRS)
    if (args.paired) return pack_paired_panels(args.b, args.depth, args.columns, panels);
#endif
    pack_panels(args.b, args.depth, args.columns, panels);
}

static __attribute__((noinline)) void whole_tile(const Matmul *args, float *a, float *b, int64_t words, float *addend,
                                                 float *c, int64_t c_row) {
    const Matrix panel = {b, TILE_COLUMNS, 1}, added = {addend, args->addend.row, 1}, result = {c, c_row, 1};
    const Matrix by_row = {a, PITCH, 1}, by_depth = {a, 1, TILE_ROWS};
    if (args->paired && args->a.column == 1) multiply_tile(true, by_row, panel, words, added, result);
    else if (args->paired) multiply_tile(true, by_depth, panel, words, added, result);
    else if (args->a.column == 1) multiply_tile(false, by_row, panel, words, added, result);
    else multiply_tile(false, by_depth, panel, words, added, result);
}

// Writes a tile that lies on an edge, or that is to be rounded.
static void put_tile(const Matmul *args, int64_t i, int64_t j, float sums[TILE_ROWS][TILE_COLUMNS]) {
    const int64_t columns = smaller(TILE_COLUMNS, args->columns - j);
    for (int64_t y = 0; y < smaller(TILE_ROWS, args->rows - i); y++) {
        if (!args->rounded.values) {
            memcpy(from(args->c, i + y, j).values, sums[y], columns * sizeof(float));
            continue;
        }
        const Halves halves[2] = {to_bf16(load(sums[y])), to_bf16(load(sums[y] + LANES))};
        float *target = part(args->rounded, true, i + y, j).values;
        if (columns == TILE_COLUMNS) memcpy(target, halves, sizeof halves);
        else memcpy(target, halves, columns * sizeof(uint16_t));
    }
}

#if defined(WITH_AMX)
static void multiply_with_amx(const Matmul *shared, float *a, float *b) {
    const Matmul args = *shared;  // The tiles' loads and stores cannot touch a copy, so it stays in registers.
    const int64_t words = paired_words(args.depth);
    const bool rounds = args.rounded.values;
    for (int64_t i = 0; i < args.rows; i += AMX_BLOCK) {
        for (int64_t j = 0; j < args.columns; j += AMX_BLOCK) {
            const int64_t rows = smaller(AMX_BLOCK, args.rows - i), columns = smaller(AMX_BLOCK, args.columns - j);
            const Matrix target = part(rounds ? args.rounded : args.c, rounds, i, j);
            const Matrix added = part(args.addend, false, i, j);
            for (int64_t y = 0; y < rows; y++) {
                prefetch_far(part(target, rounds, y, 0).values);
                prefetch_far(part(target, rounds, y, columns - 1).values);
            }
            _Alignas(64) float sums[AMX_BLOCK][AMX_BLOCK];
            amx_multiply_block((Grid){a + i * PITCH, PITCH}, (Grid){b + j * words, TILE_COLUMNS}, words, false,
                               (Grid){sums[0], AMX_BLOCK});
            for (int64_t y = 0; y < rows; y++)
                for (int64_t x = 0; x < columns; x += LANES) {
                    Floats sum = load(&sums[y][x]);
                    if (added.values) sum += read_at(added.values, y * added.row + x, columns - x, false, 0);
                    write_at(target.values, y * target.row + x, columns - x, rounds, sum);
                }
        }
    }
}
#endif

static void multiply_block(const Matmul *args, float *a, float *b) {
#if defined(WITH_AMX)
    if (args->paired) return multiply_with_amx(args, a, b);
#endif
    const int64_t words = args->paired ? paired_words(args->depth) : args->depth;
    const bool rounds = args->rounded.values;
    for (int64_t i = 0; i < args->rows; i += TILE_ROWS) {
        for (int64_t j = 0; j < args->columns; j += TILE_COLUMNS) {
            float *left = a + i * PITCH, *right = b + j * words, *added = part(args->addend, false, i, j).values;
            const bool whole = i + TILE_ROWS <= args->rows && j + TILE_COLUMNS <= args->columns;
            // Narrower vectors wait for the next rows of a; on wide ones this costs more than it saves.
            if (LANES < 16) prefetch_bytes(left + TILE_ROWS * PITCH + j / TILE_COLUMNS * AHEAD, AHEAD * sizeof(float));
            UNROLLED for (int y = 0; y < TILE_ROWS; y++) {
                const float *target = part(rounds ? args->rounded : args->c, rounds, i + y, j).values;
                prefetch(target);
                prefetch(target + (rounds ? TILE_COLUMNS / 2 : TILE_COLUMNS) - 1);
            }
            if (whole && !rounds) {
                whole_tile(args, left, right, words, added, from(args->c, i, j).values, args->c.row);
                continue;
            }
            float sums[TILE_ROWS][TILE_COLUMNS];
            whole_tile(args, left, right, words, whole ? added : NULL, sums[0], TILE_COLUMNS);
            for (int64_t y = 0; added && !whole && y < smaller(TILE_ROWS, args->rows - i); y++)
                for (int64_t x = 0; x < smaller(TILE_COLUMNS, args->columns - j); x++)
                    sums[y][x] += added[y * args->addend.row + x];
            put_tile(args, i, j, sums);
        }
    }
}

static void multiply(Matmul args, float *scratch) {
    float *packed_a = scratch, *packed_b = scratch + PITCH * ROWS;
    const int64_t passes = divide_up(args.depth, DEPTH << args.paired);
    const int64_t stride = round_up(divide_up(args.depth, passes), args.paired ? PAIRED_DEPTH : 2);
    const int64_t height = round_up(divide_up(args.rows, divide_up(args.rows, ROWS)), PAIRED_ROWS);
    for (int64_t i = 0; i < args.rows; i += height) {
        for (int64_t k = 0; k < args.depth; k += stride) {
            Matmul pass = block_of(args, i, 0, height, args.columns);
            pass.a = part(pass.a, args.paired, 0, k), pass.b = part(pass.b, args.paired, k, 0);
            pass.depth = smaller(stride, args.depth - k);
            if (k) pass.addend = pass.c;
            if (k + stride < args.depth) pass.rounded.values = NULL;
            pack_a(pass, packed_a);
            for (int64_t j = 0; j < args.columns; j += COLUMNS) {
                const Matmul block = block_of(pass, 0, j, height, COLUMNS);
                pack_b(block, packed_b);
                multiply_block(&block, packed_a, packed_b);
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

EXPORT void matmul(const Matmul *args, float *scratch, int64_t threads) {
#pragma omp parallel num_threads(threads) if (args->rows * args->depth * args->columns > PARALLEL_THRESHOLD)
    {
        const int thread = omp_get_thread_num(), down = row_parts(omp_get_num_threads(), args->rows, args->columns);
        const int64_t height = round_up(divide_up(args->rows, down), PAIRED_ROWS), i = thread % down * height;
        const int64_t width = round_up(divide_up(args->columns, omp_get_num_threads() / down), TILE_COLUMNS);
        const int64_t j = thread / down * width;
        const AmxShapes shapes_before = amx_begin();
        if (i < args->rows && j < args->columns)
            multiply(block_of(*args, i, j, height, width), scratch + thread * SCRATCH);
        amx_end(shapes_before);
    }
}
