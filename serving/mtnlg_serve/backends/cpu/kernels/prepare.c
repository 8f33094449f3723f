// Normalises rows and encodes them as a linear layer's inputs.
#include <math.h>

#include "encode.h"
#include "step.h"

typedef struct {
    Rows input;
    int64_t selected;
    const float *weight, *bias;  // Of the norm; NULL for none.
    int64_t centred;
    double epsilon;
    Rows kept;           // If it has values, the normalised rows also go here. It may be the input.
    int64_t accumulate;  // They are added to `kept`.
    int64_t lead;  // Zeros put before each row, where a rank's shard starts inside 64 inputs that are rotated together.
    Scratch shifted;
    Matrix matrix;   // The one that will multiply these rows.
    Encoded output;  // It has no panels where no matmul follows.
} Prepare;

INLINE float mean_of(const float *row, int64_t width) {
    Floats total = {0};
    for (int64_t column = 0; column < width; column += 2 * LANES)
        total += load(row + column) + load(row + column + LANES);
    return sum_lanes(total)[0] / width;
}

INLINE float variance_of(const float *row, int64_t width, float mean) {
    Floats totals[2] = {0};
    for (int32_t column = 0; column < width; column += 2 * LANES) UNROLLED for (int half = 0; half < 2; half++) {
            Floats deviation = load(row + column + half * LANES) - mean;
            if (__builtin_expect(column + 2 * LANES > width, false))
                deviation = choose(lane_numbers() + (column + half * LANES) < (int32_t)width, deviation, splat(0));
            totals[half] = multiply_add(deviation, deviation, totals[half]);
        }
    return sum_lanes(totals[0] + totals[1])[0] / width;
}

INLINE void prepare_some(Format format, const Prepare *prepare, Rows input, int64_t first, int count,
                         int64_t all_rows) {
    float means[ENCODED_ROWS], gains[ENCODED_ROWS];
    Floats shifts[ENCODED_ROWS] = {0};
    for (int row = 0; row < count && prepare->weight; row++) {
        const float *source = row_of(&input, row);
        means[row] = prepare->centred ? mean_of(source, input.width) : 0;
        gains[row] = 1 / sqrtf(variance_of(source, input.width, means[row]) + (float)prepare->epsilon);
    }
    for (int64_t start = 0, panel = first; start < prepare->matrix.inputs;
         start += panel_inputs(format), panel += all_rows) {
        const int width = smaller(panel_inputs(format), prepare->matrix.inputs - start);
        _Alignas(64) Staged values[ENCODED_ROWS];
        for (int row = 0; row < count; row++)
            for (int64_t column = start; column < start + width; column += LANES) {
                Floats value = load(row_of(&input, row) + column);
                prefetch_far(row_of(&input, row + ENCODED_ROWS) + column);
                if (prepare->weight)
                    value = multiply_add((value - means[row]) * gains[row], load(prepare->weight + column),
                                         load(prepare->bias + column));
                if (prepare->kept.values) {
                    float *kept = row_of(&prepare->kept, first + row) + column;
                    store(kept, prepare->accumulate ? load(kept) + value : value);
                }
                if (prepare->matrix.spreads) {
                    value *= load(prepare->matrix.spreads + column);
                    shifts[row] = multiply_add(value, load(prepare->matrix.centres + column), shifts[row]);
                }
                store(&values[row][column - start], value);
            }
        if (prepare->output.panels) encode_panels(format, values, count, width, prepare->output.panels + panel);
    }
    if (prepare->output.shifts)
        for (int row = 0; row < count; row++) prepare->output.shifts[first + row] = sum_lanes(shifts[row])[0];
}

INLINE void prepare_rows(Format format, Thread *thread, const Prepare *shared) {
    const Prepare prepare = *shared;  // No store can touch a copy, so it stays in registers.
    const int64_t rows = thread->step->rows[prepare.selected], end = range_end(thread, rows);
    for (int64_t first = range_start(thread, rows); first < end; first += ENCODED_ROWS) {
        const int count = smaller(ENCODED_ROWS, end - first);
        Rows input = {row_of(&prepare.input, first), prepare.input.width, prepare.input.stride};
        if (prepare.lead) {
            const Rows shifted = {scratch_of(thread, &prepare.shifted), prepare.matrix.inputs, prepare.matrix.inputs};
            memset(shifted.values, 0, count * shifted.stride * sizeof(float));
            for (int row = 0; row < count; row++)
                memcpy(row_of(&shifted, row) + prepare.lead, row_of(&input, row), input.width * sizeof(float));
            input = shifted;
        }
        prepare_some(format, &prepare, input, first, count, rows);
    }
}

EXPORT void prepare(Thread *thread, const Prepare *arguments) {
    WITH_FORMAT(arguments->output.format, prepare_rows, thread, arguments);
}
