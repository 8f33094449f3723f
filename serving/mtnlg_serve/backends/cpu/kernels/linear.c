// Matrix products, with the bias, activation, residual and the next layer's encoding fused in.
#include "encode.h"
#include "functions.h"
#include "step.h"
#include "tile.h"

// The rows of a task. Their inputs stay in the L2 cache while the weights stream past.
#define CHUNK_ROWS 132

typedef struct Linear {
    Matrix matrix;
    const float *bias;
    int64_t output_strips;
    int64_t gated;  // The strips alternate: a gate, then what it gates.
    int64_t activation;
    int64_t selected;  // Works on the wanted rows only.
    Encoded input;
    Rows output;
    int64_t accumulate;  // Adds to `output`.
    Encoded encoded_output;  // Used in place of `output` where it has blocks.
    Scratch sums;            // All zeros between tasks.
    const struct Linear *following;
} Linear;

// Memory is read one block of weights ahead, spread evenly over all the tiles that work on this block.
typedef struct {
    uintptr_t address, step;
} Lookahead;

INLINE void look_ahead(Lookahead *ahead) {
    prefetch((const void *)ahead->address);
    if (ahead->step > 64) prefetch((const void *)(ahead->address + 64));
    if (ahead->step > 128) {
        prefetch((const void *)(ahead->address + 128));
        prefetch((const void *)(ahead->address + 192));
        if (ahead->step > 256) prefetch((const void *)(ahead->address + 256));
    }
    ahead->address += ahead->step;
}

INLINE void multiply_lines(int rows, Format format, Tile *tile, const uint8_t *weights, int lines,
                           const uint32_t *inputs, Lookahead *ahead) {
    _Pragma("GCC unroll 1") for (int line = 0; line < lines; line++, weights += LINE_BYTES) {
        look_ahead(ahead);
        const uint8_t *columns[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) columns[vector] = weights + vector * LANES * 4;
        multiply_word(rows, format, tile, columns, 0, inputs + line * parts_of(format), sizeof(Block) / 4);
    }
}

INLINE void multiply_tile(int rows, Format format, const uint8_t *weights, int groups, const Block *inputs,
                          Strip *sums, Lookahead *ahead) {
    const int lines = group_lines(format);
    for (int column = 0; column < STRIP; column += tile_vectors(rows) * LANES) {
        Tile tile;
        if (!is_integer(format)) {
            EACH_SUM(rows, row, vector) tile.sums[row][vector] = load(&sums[row][column + vector * LANES]);
            multiply_lines(rows, format, &tile, weights + column * 4, groups * lines, inputs->words, ahead);
            EACH_SUM(rows, row, vector) store(&sums[row][column + vector * LANES], settled(tile.sums[row][vector]));
            continue;
        }
        for (int group = 0; group < groups; group++) {
            const uint8_t *start = weights + group * group_bytes(format);
            const uint16_t *weight_scales = (const uint16_t *)(start + lines * LINE_BYTES) + column;
            EACH_SUM(rows, row, vector) tile.sums[row][vector] = start_group(format, &inputs[row].offsets[group]);
            multiply_lines(rows, format, &tile, start + column * 4, lines,
                           inputs->words + group * lines * parts_of(format), ahead);
            EACH_SUM(rows, row, vector) {
                float *sum = &sums[row][column + vector * LANES];
                Floats product = end_group(format, tile.sums[row][vector], &inputs[row].offsets[group]);
                if (format == INT4) product *= load_bf16(weight_scales + vector * LANES);
                store(sum, multiply_add(product, splat(inputs[row].scales[group]), load(sum)));
            }
        }
    }
}

// `inputs` are the first blocks of `rows` rows, out of `all_rows`. `then` is where this thread will read next.
INLINE void multiply_strip(Format format, const uint8_t *weights, int64_t width, const Block *inputs, int rows,
                           int64_t all_rows, Strip *sums, const uint8_t *then) {
    const int passes = divide_up(rows, TILE_ROWS) * STRIP / (tile_vectors(next_tile_rows(rows)) * LANES);
    const uintptr_t step = divide_up(group_bytes(format), group_lines(format) * passes);
    const int64_t block_bytes = strip_bytes(format, block_inputs(format));
    for (int64_t left = width; left > 0; left -= block_inputs(format), weights += block_bytes, inputs += all_rows) {
        const int groups = smaller(left, block_inputs(format)) / group_size(format);
        Lookahead ahead = {(uintptr_t)(left > block_inputs(format) ? weights + block_bytes : then), step};
        for (int row = 0, count; row < rows; row += count) {
            count = next_tile_rows(rows - row);
            WITH_ROWS(count, multiply_tile, format, weights, groups, inputs + row, sums + row, &ahead);
        }
    }
}

// Moves `rows` rows of sums to `values`, scaled and with their bias, and leaves zeros for the next task.
INLINE void take_sums(const Linear *linear, int64_t stored_strip, Strip *sums, int rows, Strip *values, bool multiply) {
    for (int column = 0; column < STRIP; column += LANES) {
        const Floats scale = load(linear->matrix.scales + stored_strip * STRIP + column);
        const Floats bias = load(linear->bias + stored_strip * STRIP + column);
        for (int row = 0; row < rows; row++) {
            Floats value = multiply_add(load(&sums[row][column]), scale, bias);
            store(&sums[row][column], splat(0));
            store(&values[row][column], multiply ? value * load(&values[row][column]) : value);
        }
    }
}

static void activate_all(Activation activation, Strip *values, int rows) {
    if (activation == IDENTITY) return;
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < STRIP; column += LANES)
            store(&values[row][column], activate(activation, load(&values[row][column])));
}

// Short loops, one for each stage: in one long loop, the CPU could not overlap one row's work with the next's.
INLINE void finish_strips(Format format, const Linear *linear, Strip *sums, int64_t strip, int64_t first, int rows,
                          int64_t all_rows) {
    _Alignas(64) Strip values[LANES];
    take_sums(linear, strip << linear->gated, sums, rows, values, false);
    activate_all(linear->activation, values, rows);
    if (linear->gated) take_sums(linear, 2 * strip + 1, sums + CHUNK_ROWS, rows, values, true);
    if (linear->encoded_output.blocks) {
        encode_strips(format, &linear->encoded_output, all_rows, first, rows, strip * STRIP, values);
        return;
    }
    for (int row = 0; row < rows; row++) {
        float *out = row_of(&linear->output, first + row) + strip * STRIP;
        const float shift = linear->input.shifts ? linear->input.shifts[first + row] : 0;
        const bool accumulate = linear->accumulate;
        UNROLLED for (int column = 0; column < STRIP; column += LANES)
            store(out + column, load(&values[row][column]) + (accumulate ? load(out + column) : splat(shift)));
    }
}

static int64_t chunks_of(const Thread *thread, const Linear *linear) {
    return divide_up(thread->step->rows[linear->selected], CHUNK_ROWS);
}

static const uint8_t *weights_of(const Linear *linear, int64_t task) {
    const Matrix *matrix = &linear->matrix;
    return matrix->strips + (task % linear->output_strips << linear->gated) * strip_bytes(matrix->format, matrix->inputs);
}

// A task is one strip of outputs for one chunk of rows.
INLINE void run_tasks(Format format, Thread *thread, const Linear *linear) {
    const int64_t rows = thread->step->rows[linear->selected];
    const int64_t chunks = chunks_of(thread, linear), tasks = chunks * linear->output_strips;
    const int64_t width = linear->matrix.inputs, bytes = strip_bytes(format, width);
    const Linear *following = linear->following;
    const uint8_t *afterwards =
        weights_of(following, share_start(thread, chunks_of(thread, following) * following->output_strips));
    Strip *sums = scratch_of(thread, &linear->sums);
    for (int64_t task; next_task(thread, tasks, &task);) {
        const int64_t chunk = task / linear->output_strips, first = rows * chunk / chunks;
        const int count = rows * (chunk + 1) / chunks - first;
        const uint8_t *weights = weights_of(linear, task);
        const uint8_t *then = task + 1 == share_end(thread, tasks) ? afterwards : weights_of(linear, task + 1);
        for (int half = 0; half <= linear->gated; half++, weights += bytes)
            multiply_strip(format, weights, width, linear->input.blocks + first, count, rows, sums + half * CHUNK_ROWS,
                           half < linear->gated ? weights + bytes : then);
        for (int row = 0; row < count; row += LANES)
            finish_strips(format, linear, sums + row, task % linear->output_strips, first + row,
                          smaller(LANES, count - row), rows);
    }
}

EXPORT void linear(Thread *thread, const Linear *arguments) {
    WITH_FORMAT(arguments->matrix.format, run_tasks, thread, arguments);
}

EXPORT int64_t linear_scratch_bytes(void) { return 2 * CHUNK_ROWS * sizeof(Strip); }
EXPORT int64_t format_input_bits(int64_t format) { return input_bits(format); }
