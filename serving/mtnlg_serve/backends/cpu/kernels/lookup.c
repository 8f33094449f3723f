// Fetches rows: embeddings out of a packed matrix, which a tied head shares, and the wanted rows out of all.
#include "formats.h"
#include "step.h"

typedef struct {
    Matrix matrix;
    int64_t first_id, id_count;  // Other ids belong to other ranks, and give zeros.
    int64_t by_position;
    Rows output;
    int64_t accumulate;
} Lookup;

typedef struct {
    Rows input, output;
} Select;

INLINE float weight_in(Format format, uint32_t word, int index) {
    const int per_part = weights_per_word(format) / parts_of(format);
    const uint32_t bits = word >> (index % per_part * parts_of(format) + index / per_part) * weight_bits(format);
    if (is_integer(format)) return (int)(bits & 0xFF) - weight_offset(format);
    union {
        uint32_t bits;
        float value;
    } weight = {bits << (32 - weight_bits(format))};
    return weight.value;
}

INLINE void add_row(Format format, const Matrix *matrix, int64_t id, float *restrict out) {
    const uint32_t *words = (const uint32_t *)(matrix->strips + id / STRIP * strip_bytes(format, matrix->inputs));
    const float scale = matrix->scales[id];
    for (int64_t line = 0; line < matrix->inputs / weights_per_word(format); line++) {
        const uint32_t word = words[line * STRIP + id % STRIP];
        UNROLLED for (int index = 0; index < weights_per_word(format); index++) {
            const int64_t column = line * weights_per_word(format) + index;
            const float stored = weight_in(format, word, index);
            out[column] += format == INT8 ? (scale * stored + matrix->centres[column]) * matrix->spreads[column] : stored;
        }
    }
}

EXPORT void lookup(Thread *thread, const Lookup *lookup) {
    const Matrix *matrix = &lookup->matrix;
    const int32_t *ids = lookup->by_position ? thread->step->positions : thread->step->ids;
    EACH_OF_SHARE(thread, thread->step->rows[0], row) {
        float *out = row_of(&lookup->output, row);
        if (!lookup->accumulate) memset(out, 0, matrix->inputs * sizeof(float));
        const int64_t id = ids[row] - lookup->first_id;
        if (id < 0 || id >= lookup->id_count) continue;
        if (matrix->format == FP32) add_row(FP32, matrix, id, out);
        else if (matrix->format == BF16) add_row(BF16, matrix, id, out);
        else add_row(INT8, matrix, id, out);
    }
}

EXPORT void select_rows(Thread *thread, const Select *select) {
    EACH_OF_SHARE(thread, thread->step->rows[1], row)
        memcpy(row_of(&select->output, row), row_of(&select->input, thread->step->wanted[row]),
               round_up(select->input.width, STRIP) * sizeof(float));
}
