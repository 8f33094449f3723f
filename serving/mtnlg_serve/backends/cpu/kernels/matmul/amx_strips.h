// Multiplies strips of int8 or bf16 with AMX. A strip's lines and a buffer's panels are already in its tiles' order.
#pragma once

#include "amx.h"
#include "linear.h"
#include "streams.h"

// Integer sums are exact, so VNNI may take the fewest rows. bf16 sums would differ from the vector instruction's.
INLINE bool amx_takes(Format format, int64_t rows) {
    return format == BF16 || (format == INT8 && rows > STREAMED_TILE_ROWS);
}

_Static_assert(STREAMS * AMX_ROWS <= CHUNK_ROWS, "Each stream has sums of its own.");

// Tiles 0 to 3 hold sums: 32 rows of 32 outputs if `tall`, and otherwise 16 rows of 64.
#define EACH_SUM_TILE(operation, tall, sums)                                                                           \
    do {                                                                                                               \
        operation(0, &(sums)[0][0], sizeof(Sums));                                                                     \
        operation(1, &(sums)[0][16], sizeof(Sums));                                                                    \
        operation(2, (tall) ? &(sums)[AMX_ROWS][0] : &(sums)[0][32], sizeof(Sums));                                    \
        operation(3, (tall) ? &(sums)[AMX_ROWS][16] : &(sums)[0][48], sizeof(Sums));                                   \
    } while (0)

#define PRODUCT(sums, inputs, weights)                                                                                 \
    do {                                                                                                               \
        if (format == BF16) AMX_BF16(sums, inputs, weights);                                                           \
        else AMX_INT8(sums, inputs, weights);                                                                          \
    } while (0)

// Adds 16 lines of weights times 16 words of each row.
INLINE void add_products(Format format, bool tall, const uint8_t *weights, const uint32_t *inputs) {
    AMX_LOAD(4, inputs, sizeof(Panel));
    AMX_LOAD(6, weights, LINE_BYTES);
    PRODUCT(0, 4, 6);
    AMX_LOAD(7, weights + 64, LINE_BYTES);
    PRODUCT(1, 4, 7);
    if (tall) {
        AMX_LOAD(5, inputs + AMX_ROWS * sizeof(Panel) / 4, sizeof(Panel));
        PRODUCT(2, 5, 6);
        PRODUCT(3, 5, 7);
    } else {
        AMX_LOAD(5, weights + 128, LINE_BYTES);
        PRODUCT(2, 4, 5);
        AMX_LOAD(6, weights + 192, LINE_BYTES);
        PRODUCT(3, 4, 6);
    }
}

// Adds a panel's integer sums to the rows' totals, with the roundings of vector_strips.h.
INLINE void add_scaled(int rows, int columns, const Sums *whole, const Panel *inputs, Sums *totals) {
    for (int row = 0; row < rows; row++) {
        const Ints offset = splat_word(inputs[row].offsets);
        const Floats scale = splat(inputs[row].scales[0]);
        UNROLLED for (int column = 0; column < columns; column += LANES) {
            const Floats sum = to_floats((Ints)load(&whole[row][column]) + offset);
            store(&totals[row][column], multiply_add(sum, scale, load(&totals[row][column])));
        }
    }
}

// Some rows, with the panels of `width` of their inputs.
typedef struct {
    const Panel *inputs;
    int64_t all_rows, width;
    int rows;
    int prefetches;  // Cache lines, for each 16 lines of weights that are multiplied.
} Block;

// int8 adds to `totals`. bf16 leaves its sums in `stored`, and if it `resumes`, starts from those.
INLINE void multiply_block(Format format, bool tall, Block block, const uint8_t *weights, bool resumes, Sums *stored,
                           Sums *totals, Lookahead *ahead) {
    if (format == BF16 && resumes) EACH_SUM_TILE(AMX_LOAD, tall, stored);
    else amx_zero_sums();
    for (int64_t left = block.width; left > 0; left -= panel_inputs(format), block.inputs += block.all_rows) {
        const int words = smaller(left, panel_inputs(format)) / weights_per_word(format);
        for (int word = 0; word < words; word += AMX_ROWS, weights += AMX_ROWS * LINE_BYTES) {
            add_products(format, tall, weights, block.inputs->words + word);
            for (int done = 0; done < block.prefetches; done += 2) {
                prefetch_far((const void *)ahead->address), prefetch_far((const void *)(ahead->address + 64));
                advance(true, ahead);
            }
        }
        if (format == BF16) continue;
        EACH_SUM_TILE(AMX_STORE, tall, stored);
        amx_zero_sums();
        add_scaled(block.rows, tall ? STRIP / 2 : STRIP, stored, block.inputs, totals);
    }
    if (format == BF16) EACH_SUM_TILE(AMX_STORE, tall, stored);
}

#define PREFETCH_STEP 128
#define TILE_CACHE_LINES (AMX_ROWS * LINE_BYTES / 64)

// Up to one tile of rows, where memory is the limit: a panel of each strip in turn.
INLINE void multiply_few_rows(Format format, Strips strips, Block block, Work *work, Strips next,
                              const Epilogue epilogues[]) {
    block.prefetches = TILE_CACHE_LINES;
    for (int64_t left = block.width, done = 0; left > 0; left -= block.width, block.inputs += block.all_rows) {
        Lookahead ahead = lookahead_from(format, strips, done, next, PREFETCH_STEP);
        block.width = smaller(left, panel_inputs(format));
        for (int stream = 0; stream < strips.count; stream++) {
            Sums *stored = work->amx_sums + (format == BF16 ? stream * AMX_ROWS : 0), *totals = work->sums;
            totals += stream * block.rows;
            multiply_block(format, false, block, strips.weights + stream * strips.bytes + done, done, stored, totals,
                           &ahead);
            if (left == block.width) finish_tile(epilogues + stream, format == BF16 ? stored : totals, 0, block.rows);
        }
        complete(&ahead);
        done += strip_bytes(format, block.width);
    }
}

// One strip, which stays in the L2 cache, through all rows. Meanwhile the whole next strip is prefetched.
INLINE void multiply_many_rows(Format format, const uint8_t *weights, Block block, Work *work, Strips next,
                               const Epilogue *epilogue) {
    const int rows = block.rows;
    Sums *const stored = work->amx_sums, *const totals = work->sums;
    const int64_t share = round_up(divide_up(next.bytes, STREAMS), 64);
    Lookahead ahead = lookahead_at(next.weights, share, PREFETCH_STEP, share, STREAMS);
    block.prefetches = divide_up(TILE_CACHE_LINES, divide_up(rows, AMX_ROWS));
    for (int row = 0; row < rows; row += block.rows, block.inputs += block.rows) {
        block.rows = smaller(2 * AMX_ROWS, rows - row);
        for (int each = row; each < row + block.rows; each++) prefetch_outputs(epilogue, each);
        if (block.rows <= AMX_ROWS) multiply_block(format, false, block, weights, false, stored, totals, &ahead);
        else
            for (int column = 0; column < STRIP; column += STRIP / 2)
                multiply_block(format, true, block, weights + column * 4, false, (Sums *)(*stored + column),
                               (Sums *)(*totals + column), &ahead);
        finish_tile(epilogue, format == BF16 ? stored : totals, row, block.rows);
    }
}

// The arguments are those of multiply_with_vectors.
INLINE void multiply_with_amx(Format format, Strips strips, int64_t width, const Panel *inputs, int rows,
                              int64_t all_rows, Work *work, Strips next, const Epilogue epilogues[]) {
    const Block block = {inputs, all_rows, width, rows};
    if (rows <= AMX_ROWS) multiply_few_rows(format, strips, block, work, next, epilogues);
    else multiply_many_rows(format, strips.weights, block, work, next, epilogues);
}
