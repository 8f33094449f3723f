// Fetches rows: embeddings, out of a plain table or a tied head's packed matrix; and the selected rows out of all.
#include "rotation.h"
#include "step.h"

typedef enum { BY_ID, BY_POSITION, BY_SEGMENT } Key;

typedef struct {
    Matrix matrix;  // One with no scales is a plain table: whole rows of fp32 or bf16, one after another.
    int64_t first_id, id_count;  // Other ids belong to other ranks, and give zeros.
    int64_t key;
    Rows output;
    int64_t accumulate;
    double scale;
} Lookup;

typedef struct {
    Rows input, output;
} Select;

INLINE float weight_in(Format format, uint32_t word, int index) {
    const int per_part = weights_per_word(format) / parts_of(format);
    const uint32_t bits = word >> (index % per_part * parts_of(format) + index / per_part) * weight_bits(format);
    if (is_integer(format)) return (int)(bits & 0xFF) - stored_offset(format);
    union {
        uint32_t bits;
        float value;
    } weight = {bits << (32 - weight_bits(format))};
    return weight.value;
}

INLINE void add_row(Format format, const Matrix *matrix, int64_t id, float scale, float *out) {
    const uint32_t *word =
        (const uint32_t *)(matrix->strips + id / STRIP * strip_bytes(format, matrix->inputs)) + id % STRIP;
    for (int64_t start = 0; start < matrix->inputs; start += STRIP) {
        _Alignas(64) float stored[STRIP];
        for (int column = 0; column < STRIP; column += weights_per_word(format), word += STRIP)
            UNROLLED for (int index = 0; index < weights_per_word(format); index++)
                stored[column + index] = weight_in(format, *word, index);
        if (format == INT8) rotate_all(stored, STRIP);
        for (int64_t column = start; column < start + STRIP; column += LANES) {
            Floats value = load(stored + column - start);
            if (format == INT8)
                value = (value * matrix->scales[id] + load(matrix->centres + column)) * load(matrix->spreads + column);
            store(out + column, load(out + column) + value * scale);
        }
    }
}

static void add_plain_row(const Matrix *table, int64_t id, float scale, float *out) {
    for (int64_t column = 0, at = id * table->inputs; column < table->inputs; column += LANES, at += LANES) {
        const Floats value = table->format == FP32 ? load(table->strips + at * 4) : load_bf16(table->strips + at * 2);
        store(out + column, load(out + column) + value * scale);
    }
}

EXPORT void lookup(Thread *thread, const Lookup *lookup) {
    const Matrix *matrix = &lookup->matrix;
    const Step *step = thread->step;
    const int32_t *ids =
        lookup->key == BY_ID ? step->ids : lookup->key == BY_POSITION ? step->positions : step->segments;
    EACH_IN_RANGE(thread, step->rows[0], row) {
        float *out = row_of(&lookup->output, row);
        if (!lookup->accumulate) memset(out, 0, matrix->inputs * sizeof(float));
        const int64_t id = ids[row] - lookup->first_id;
        if (id < 0 || id >= lookup->id_count) continue;
        if (!matrix->scales) add_plain_row(matrix, id, lookup->scale, out);
        else if (matrix->format == FP32) add_row(FP32, matrix, id, lookup->scale, out);
        else if (matrix->format == BF16) add_row(BF16, matrix, id, lookup->scale, out);
        else add_row(INT8, matrix, id, lookup->scale, out);
    }
}

EXPORT void select_rows(Thread *thread, const Select *select) {
    EACH_IN_RANGE(thread, thread->step->rows[1], row)
        memcpy(row_of(&select->output, row), row_of(&select->input, thread->step->selected_rows[row]),
               round_up(select->input.width, STRIP) * sizeof(float));
}
