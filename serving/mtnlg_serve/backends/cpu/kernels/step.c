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

static const char *add_seq(Step *step, Progress *done, int64_t start, int64_t end, int32_t sequence_length,
                           const int32_t *block_table) {
    if (start < 0 || end > step->context) return "a position is outside the context";
    if (end - start > step->rows[0] - done->row) return "its sequences hold more than its tokens";
    for (int32_t position = start; position < end; position++, done->row++) {
        if (position == start || position % (block_table ? KV_BLOCK_SIZE : ENCODER_RUN) == 0)
            step->runs[step->run_count++] = (Run){block_table, done->row, position, 0, done->selected, 0, end};
        Run *run = &step->runs[step->run_count - 1];
        run->length++;
        step->positions[done->row] = position;
        step->sequence_lengths[done->row] = sequence_length;
        if (done->selected < step->rows[1] && step->selected_rows[done->selected] == done->row)
            run->num_selected++, done->selected++;
    }
    return NULL;
}

static const char *check_complete(const Step *step, Progress done) {
    if (done.row < step->rows[0]) return "its sequences hold fewer than its tokens";
    return done.selected == step->rows[1] ? NULL : "the selected rows are not among its tokens, in rising order";
}

// Of the blocks that the tokens from `start` read. Those that a window has passed may be freed.
static bool blocks_in_cache(const Step *step, const int32_t *block_table, int64_t start, int64_t blocks) {
    const int64_t groups = step->cache_groups;
    const int64_t first_kept = step->window ? larger(0, start - step->window + 1) / KV_BLOCK_SIZE : blocks;
    if (groups == step->full_groups) return all_below(block_table, blocks * groups, step->num_blocks);
    bool inside = true;
    for (int64_t index = 0; index < blocks; index++)
        inside &= all_below(block_table + index * groups, index < first_kept ? step->full_groups : groups,
                            step->num_blocks);
    return inside;
}

// A decoder's plan goes on with each sequence's start, length, whole length, block table's size and block table.
EXPORT const char *read_plan(Step *step, const int32_t *plan, int64_t size) {
    Progress done = {0};
    const char *error = read_tokens(step, plan);
    if (error) return error;
    for (const int32_t *seq = step->selected_rows + step->rows[1]; seq < plan + size; seq += 4 + seq[3]) {
        const int64_t start = seq[0], end = start + seq[1], blocks = divide_up(end, KV_BLOCK_SIZE);
        if ((error = add_seq(step, &done, start, end, seq[2], seq + 4))) return error;
        if (seq[3] < blocks * step->cache_groups) return "a sequence has too few KV blocks";
        if (!blocks_in_cache(step, seq + 4, start, blocks)) return "a KV block is outside the cache";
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
        if ((error = add_seq(step, &done, 0, *length, *length, NULL))) return error;
    return check_complete(step, done);
}
