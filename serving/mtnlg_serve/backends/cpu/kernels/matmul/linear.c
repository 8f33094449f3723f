// Matmuls, with the bias, activation, residual and the next layer's encoding fused in.
#include "encode.h"
#include "functions.h"
#include "step.h"
#include "tile.h"

// The rows of a task. Their inputs stay in the L2 cache while the weights stream past.
#define CHUNK_ROWS 132
// From here on, arithmetic takes longer than reading the weights, and every tile is full or lacks one row.
#define MANY_ROWS (4 * TILE_ROWS)

typedef struct Linear {
    Matrix matrix;
    const float *bias;
    int64_t output_strips;
    int64_t gated;  // The strips alternate: a gate, then what it gates.
    int64_t activation;
    int64_t selected;  // Works on the selected rows only.
    Encoded input;
    Rows output;
    int64_t accumulate;      // Adds to `output`.
    Encoded encoded_output;  // Used in place of `output` where it has panels.
    Scratch work;
    const struct Linear *following;
} Linear;

typedef float Sums[STRIP];

typedef struct {
    Sums sums[CHUNK_ROWS];  // All zeros between strips.
    Staged staged[CHUNK_ROWS];
    float widened[PANEL_WORDS][STRIP];
} Work;

typedef enum { REPLACE, ADD, MULTIPLY, SHIFT } Combine;

// Memory is read one panel of weights ahead, spread evenly over all the tiles that work on this panel.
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

// The loops run at least once. If GCC cannot tell, it copies sums between registers inside them.
INLINE void multiply_lines(int rows, bool many, Format format, Tile *tile, const uint8_t *weights, int lines,
                           const uint32_t *inputs, const Sums *sums, Lookahead *ahead) {
    const uint8_t *const end = weights + lines * LINE_BYTES;
    int64_t word = 0;
    NOT_UNROLLED do {
        if (many) {  // Their inputs and sums do not fit in the L1 cache, so the next tile's are fetched too.
            prefetch_far((const void *)ahead->address), ahead->address += ahead->step;
            prefetch((const uint8_t *)inputs + rows * sizeof(Panel) + word * 32);
            prefetch((const uint8_t *)(sums + (is_integer(format) ? 0 : rows)) + word * 32);
        } else look_ahead(ahead);
        const uint8_t *columns[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++)
            columns[vector] = weights + vector * LANES * 4;
        multiply_word(rows, format, tile, columns, 0, inputs + word, sizeof(Panel) / 4);
        weights += LINE_BYTES, word += parts_of(format);
    } while (weights < end);
}

// Floats add to the sums in memory directly. Integers are summed exactly first, over the inputs that share a scale.
INLINE void multiply_tile(int rows, bool many, Format format, const uint8_t *weights, int lines, const Panel *inputs,
                          Sums *sums, Lookahead *ahead) {
    const int group_lines = format == INT4 ? INT4_LINES : lines, groups = format == INT4 ? lines / INT4_LINES : 1;
    for (int column = 0; column < STRIP; column += tile_vectors(rows) * LANES)
        for (int group = 0; group < groups; group++) {
            const uint8_t *start = weights + group * INT4_GROUP_BYTES;
            const uint16_t *int4_scales = (const uint16_t *)(start + INT4_LINES * LINE_BYTES) + column;
            Tile tile;
            EACH_SUM(rows, row, vector) {
                const float *sum = &sums[row][column + vector * LANES];
                tile.sums[row][vector] =
                    is_integer(format) ? first_sum(&inputs[row].offsets[group]) : load(sum);
            }
            multiply_lines(rows, many, format, &tile, start + column * 4, group_lines,
                           inputs->words + group * INT4_LINES * parts_of(format), sums, ahead);
            UNROLLED for (int row = 0; row < rows; row++) {
                const Floats scale = splat(inputs[row].scales[group]);
                UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) {
                    float *sum = &sums[row][column + vector * LANES];
                    Floats result = take_sum(tile.sums[row][vector]);
                    if (is_integer(format)) result = to_floats((Ints)result);
                    if (format == INT4) result *= load_bf16(int4_scales + vector * LANES);
                    store(sum, is_integer(format) ? multiply_add(result, scale, load(sum)) : result);
                }
            }
        }
}

// Moves the sums of stored strip `stored` to their outputs, and leaves zeros for the next strip.
INLINE void finish_as(Activation activation, Combine combine, const Linear *linear, int64_t stored, Sums *sums,
                      int rows, Rows out, const float *shifts) {
    Floats scales[STRIP_VECTORS], biases[STRIP_VECTORS];
    UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) {
        scales[vector] = load(linear->matrix.scales + stored * STRIP + vector * LANES);
        biases[vector] = load(linear->bias + stored * STRIP + vector * LANES);
    }
    for (int row = 0; row < rows; row++)
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) {
            float *sum = &sums[row][vector * LANES], *target = row_of(&out, row) + vector * LANES;
            Floats value = activate(activation, multiply_add(load(sum), scales[vector], biases[vector]));
            store(sum, splat(0));
            if (combine == ADD) value += load(target);
            if (combine == MULTIPLY) value *= load(target);
            store(target, combine == SHIFT ? value + shifts[row] : value);
        }
}

// Where the sums of one stored strip go.
typedef struct {
    const Linear *linear;
    int64_t stored;
    int64_t first_row;  // Among the step's; `out` starts there.
    Rows out;
} Epilogue;

static void finish_tile(const Epilogue *epilogue, Sums *sums, int row, int rows) {
    const Linear *linear = epilogue->linear;
    const Rows out = {row_of(&epilogue->out, row), STRIP, epilogue->out.stride};
#define FINISH(activation, combine) finish_as(activation, combine, linear, epilogue->stored, sums, rows, out, NULL)
    if (epilogue->stored & linear->gated) FINISH(IDENTITY, MULTIPLY);
    else if (linear->accumulate) FINISH(IDENTITY, ADD);
    else if (linear->input.shifts)
        finish_as(IDENTITY, SHIFT, linear, epilogue->stored, sums, rows, out,
                  linear->input.shifts + epilogue->first_row + row);
    else if (linear->activation == GELU && is_integer(linear->matrix.format)) FINISH(ROUGH_GELU, REPLACE);
    else if (linear->activation == GELU) FINISH(GELU, REPLACE);
    else if (linear->activation == GELU_TANH) FINISH(GELU_TANH, REPLACE);
    else if (linear->activation == RELU) FINISH(RELU, REPLACE);
    else if (linear->activation == SILU) FINISH(SILU, REPLACE);
    else FINISH(IDENTITY, REPLACE);
}

// Widens a panel of bf16 weights into fp32 once, for a CPU on which each tile would have to do so again.
INLINE void widen_panel(const uint8_t *weights, int lines, Work *work) {
    for (int line = 0; line < lines; line++)
        UNROLLED for (int column = 0; column < STRIP; column += LANES) UNROLLED for (int part = 0; part < 2; part++)
            store(&work->widened[2 * line + part][column],
                  (Floats)part_of(BF16, (Words)load(weights + line * LINE_BYTES + column * 4), part));
}

// `inputs` are the first panels of `rows` rows, out of `all_rows`. `next_weights` is where this thread will read next.
// A tile's outputs are fetched before its last panel and written right after it, so that no step only waits for memory.
INLINE void multiply_strip(Format format, const uint8_t *weights, int64_t width, const Panel *inputs, int rows,
                           int64_t all_rows, Work *work, const uint8_t *next_weights, const Epilogue *epilogue) {
    const int passes = divide_up(rows, TILE_ROWS) * STRIP / (tile_vectors(next_tile_rows(rows)) * LANES);
    const int64_t panel_bytes = strip_bytes(format, panel_inputs(format));
    const bool many = format != INT4 && rows >= MANY_ROWS, widens = format == BF16 && parts_of(format) == 2;
    const int panel_lines = many && widens ? PANEL_WORDS : panel_inputs(format) / weights_per_word(format);
    const uintptr_t step = divide_up(panel_bytes / panel_lines, passes);
    for (int64_t left = width; left > 0; left -= panel_inputs(format), weights += panel_bytes, inputs += all_rows) {
        const int lines = smaller(left, panel_inputs(format)) / weights_per_word(format);
        const bool last = left <= panel_inputs(format);
        Lookahead ahead = {(uintptr_t)(last ? next_weights : weights + panel_bytes), step};
        if (many && widens) widen_panel(weights, lines, work);
        for (int row = 0, count; row < rows; row += count) {
            Sums *sums = work->sums + row;
            count = next_tile_rows(rows - row);
            for (int each = row; last && each < row + count; each++)
                UNROLLED for (int column = 0; column < STRIP; column += 16)
                    prefetch_far(row_of(&epilogue->out, each) + column);
#define MANY(rows)                                                                                                     \
    multiply_tile(rows, true, widens ? FP32 : format, widens ? (const uint8_t *)work->widened : weights,               \
                  lines << widens, inputs + row, sums, &ahead)
            if (!many) WITH_ROWS(count, multiply_tile, false, format, weights, lines, inputs + row, sums, &ahead);
            else if (count == TILE_ROWS) MANY(TILE_ROWS);
            else MANY(TILE_ROWS - 1);
            if (last) finish_tile(epilogue, sums, row, count);
        }
    }
}

// A task is a chunk of rows times one strip of outputs; or, where those are encoded, times one panel of them.
typedef struct {
    int64_t chunks, strips_each, per_chunk, count;
} Tasks;

static Tasks tasks_of(const Thread *thread, const Linear *linear) {
    const int64_t chunks = divide_up(thread->step->rows[linear->selected], CHUNK_ROWS);
    const int64_t strips_each = linear->encoded_output.panels ? panel_inputs(linear->matrix.format) / STRIP : 1;
    const int64_t per_chunk = divide_up(linear->output_strips, strips_each);
    return (Tasks){chunks, strips_each, per_chunk, chunks * per_chunk};
}

static const uint8_t *weights_of(const Linear *linear, const Tasks *tasks, int64_t task) {
    const Matrix *matrix = &linear->matrix;
    const int64_t strip = task % tasks->per_chunk * tasks->strips_each;
    return matrix->strips + (strip << linear->gated) * strip_bytes(matrix->format, matrix->inputs);
}

INLINE void run_tasks(Format format, Thread *thread, const Linear *linear) {
    const int64_t rows = thread->step->rows[linear->selected], width = linear->matrix.inputs;
    const Tasks tasks = tasks_of(thread, linear), following = tasks_of(thread, linear->following);
    const uint8_t *next_layer = weights_of(linear->following, &following, range_start(thread, following.count));
    Panel *encoded = linear->encoded_output.panels;
    Work *work = scratch_of(thread, &linear->work);
    for (int64_t task; next_task(thread, tasks.count, &task);) {
        const int64_t chunk = task / tasks.per_chunk, panel = task % tasks.per_chunk;
        const int64_t first = rows * chunk / tasks.chunks;
        const int64_t start = panel * tasks.strips_each;
        const int64_t end = smaller(start + tasks.strips_each, linear->output_strips);
        const int count = rows * (chunk + 1) / tasks.chunks - first;
        const uint8_t *weights = weights_of(linear, &tasks, task);
        const uint8_t *next_weights =
            task + 1 == range_end(thread, tasks.count) ? next_layer : weights_of(linear, &tasks, task + 1);
        for (int64_t strip = start; strip < end; strip++) {
            Rows out = {work->staged[0] + (strip - start) * STRIP, STRIP, sizeof(Staged) / sizeof(float)};
            if (!encoded) out = (Rows){row_of(&linear->output, first) + strip * STRIP, STRIP, linear->output.stride};
            for (int half = 0; half <= linear->gated; half++) {
                const uint8_t *next = weights + strip_bytes(format, width);
                const Epilogue epilogue = {linear, (strip << linear->gated) + half, first, out};
                multiply_strip(format, weights, width, linear->input.panels + first, count, rows, work,
                               half < linear->gated || strip + 1 < end ? next : next_weights, &epilogue);
                weights = next;
            }
        }
        for (int row = 0; encoded && row < count; row += ENCODED_ROWS)
            encode_panels(format, work->staged + row, smaller(ENCODED_ROWS, count - row), (end - start) * STRIP,
                          encoded + panel * rows + first + row);
    }
}

EXPORT void linear(Thread *thread, const Linear *arguments) {
    WITH_FORMAT(arguments->matrix.format, run_tasks, thread, arguments);
}

EXPORT int64_t linear_scratch_bytes(void) { return sizeof(Work); }
EXPORT int64_t format_input_bits(int64_t format) { return input_bits(format); }
