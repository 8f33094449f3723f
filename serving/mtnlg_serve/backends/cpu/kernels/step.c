// Parses a batch's int32 plan, which must outlive the step. Each function returns NULL, or why it is out of bounds.
#include "step.h"

// An encoder's runs are long, since each lays out the keys and values of its whole sequence again.
#define ENCODER_RUN 128

static bool all_below(const int32_t *values, int64_t count, int64_t limit) {
    bool inside = true;
    for (int64_t index = 0; index < count; index++) inside &= values[index] >= 0 && values[index] < limit;
    return inside;
}

// How many of the step's tokens, and of its selected rows, are in runs so far.
typedef struct {
    int32_t row, selected;
} Progress;

// Every plan starts with the token count, the selected count, the ids and the selected rows.
static const char *read_tokens(Step *step, const int32_t *plan) {
    const int64_t tokens = step->rows[0] = plan[0], selected = step->rows[1] = plan[1];
    if (tokens > step->max_tokens || selected > tokens) return "it has too many tokens";
    step->ids = plan + 2, step->selected_rows = step->ids + tokens, step->run_count = 0;
    return all_below(step->ids, tokens, step->vocabulary) ? NULL : "a token is outside the vocabulary";
}

static const char *add_seq(Step *step, Progress *done, int64_t start, int64_t end, const int32_t *block_table) {
    if (start < 0 || end > step->context) return "a position is outside the context";
    if (end - start > step->rows[0] - done->row) return "its sequences hold more than its tokens";
    for (int32_t position = start; position < end; position++, done->row++) {
        if (position == start || position % (block_table ? KV_BLOCK_SIZE : ENCODER_RUN) == 0)
            step->runs[step->run_count++] = (Run){block_table, done->row, position, 0, done->selected, 0, end};
        Run *run = &step->runs[step->run_count - 1];
        run->length++;
        step->positions[done->row] = position;
        if (done->selected < step->rows[1] && step->selected_rows[done->selected] == done->row)
            run->num_selected++, done->selected++;
    }
    return NULL;
}

static const char *check_complete(const Step *step, Progress done) {
    if (done.row < step->rows[0]) return "its sequences hold fewer than its tokens";
    return done.selected == step->rows[1] ? NULL : "the selected rows are not among its tokens, in rising order";
}

// A decoder's plan goes on with each sequence's start, length, block count and block table.
EXPORT const char *read_plan(Step *step, const int32_t *plan, int64_t size) {
    Progress done = {0};
    const char *error = read_tokens(step, plan);
    if (error) return error;
    for (const int32_t *seq = step->selected_rows + step->rows[1]; seq < plan + size; seq += 3 + seq[2]) {
        const int64_t start = seq[0], end = start + seq[1];
        if ((error = add_seq(step, &done, start, end, seq + 3))) return error;
        if (seq[2] < divide_up(end, KV_BLOCK_SIZE)) return "a sequence has too few KV blocks";
        if (!all_below(seq + 3, seq[2], step->num_blocks)) return "a KV block is outside the cache";
    }
    return check_complete(step, done);
}

// An encoder's plan goes on with each token's segment, and then each sequence's length.
EXPORT const char *read_encoder_plan(Step *step, const int32_t *plan, int64_t size) {
    Progress done = {0};
    const char *error = read_tokens(step, plan);
    if (error) return error;
    step->segments = step->selected_rows + step->rows[1];
    if (step->segment_count && !all_below(step->segments, step->rows[0], step->segment_count))
        return "a segment is not one of the model's";
    for (const int32_t *length = step->segments + step->rows[0]; length < plan + size; length++)
        if ((error = add_seq(step, &done, 0, *length, NULL))) return error;
    return check_complete(step, done);
}
