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
    int64_t lead;  // Zeros put before each row, where a rank's share starts inside a group of int4 weights.
    Scratch shifted;
    Matrix matrix;  // The one that these rows will meet.
    Encoded output;
} Prepare;

INLINE float mean_of(const float *row, int64_t width) {
    Floats total = {0};
    for (int64_t column = 0; column < width; column += 2 * LANES) total += load(row + column) + load(row + column + LANES);
    return sum_lanes(total)[0] / width;
}

INLINE float variance_of(const float *row, int64_t width, float mean) {
    Floats totals[2] = {0};
    for (int32_t column = 0; column < width; column += 2 * LANES)
        UNROLLED for (int half = 0; half < 2; half++) {
            Ints inside = lane_numbers() + (column + half * LANES) < (int32_t)width;
            Floats deviation = choose(inside, load(row + column + half * LANES) - mean, splat(0));
            totals[half] = multiply_add(deviation, deviation, totals[half]);
        }
    return sum_lanes(totals[0] + totals[1])[0] / width;
}

INLINE void prepare_rows(Format format, Thread *thread, const Prepare *shared) {
    const Prepare prepare = *shared;
    const int64_t rows = thread->step->rows[prepare.selected], width = prepare.input.width;
    const int64_t padded = prepare.matrix.inputs;
    EACH_OF_SHARE(thread, rows, row) {
        const float *source = row_of(&prepare.input, row);
        if (prepare.lead) {
            float *shifted = memset(scratch_of(thread, &prepare.shifted), 0, padded * sizeof(float));
            memcpy(shifted + prepare.lead, source, width * sizeof(float));
            source = shifted;
        }
        const float mean = prepare.centred ? mean_of(source, width) : 0;
        const float gain = prepare.weight ? 1 / sqrtf(variance_of(source, width, mean) + (float)prepare.epsilon) : 1;
        Floats shift = {0};
        for (int64_t start = 0; start < padded; start += STRIP) {
            Floats values[STRIP_VECTORS];
            UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) {
                const int64_t column = start + vector * LANES;
                values[vector] = load(source + column);
                if (prepare.weight)
                    values[vector] = multiply_add((values[vector] - mean) * gain, load(prepare.weight + column),
                                                  load(prepare.bias + column));
                if (prepare.matrix.spreads) {
                    values[vector] *= load(prepare.matrix.spreads + column);
                    shift = multiply_add(values[vector], load(prepare.matrix.centres + column), shift);
                }
            }
            encode_strip(format, &prepare.output, rows, row, start, values);
        }
        if (prepare.output.shifts) prepare.output.shifts[row] = sum_lanes(shift)[0];
    }
}

EXPORT void prepare(Thread *thread, const Prepare *arguments) {
    WITH_FORMAT(arguments->output.format, prepare_rows, thread, arguments);
}
