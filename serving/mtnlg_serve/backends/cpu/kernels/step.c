// Reads a step's plan, which must outlive it. Each function returns NULL, or why it would reach outside the buffers.
#include "step.h"

// An encoder's runs are long, since each lays out the keys and values of its whole sequence again.
#define ENCODER_RUN 128

static bool all_below(const int32_t *values, int64_t count, int64_t limit) {
    bool inside = true;
    for (int64_t index = 0; index < count; index++) inside &= values[index] >= 0 && values[index] < limit;
    return inside;
}

// How many of the step's tokens, and of its wanted rows, are in runs so far.
typedef struct {
    int32_t row, wanted;
} Progress;

// Every plan starts with the token count, the wanted count, the ids and the wanted rows.
static const char *read_tokens(Step *step, const int32_t *plan) {
    const int64_t tokens = step->rows[0] = plan[0], wanted = step->rows[1] = plan[1];
    if (tokens > step->max_tokens || wanted > tokens) return "it has too many tokens";
    step->ids = plan + 2, step->wanted = step->ids + tokens, step->run_count = 0;
    return all_below(step->ids, tokens, step->vocabulary) ? NULL : "a token is outside the vocabulary";
}

static const char *add_span(Step *step, Progress *done, int64_t start, int64_t end, const int32_t *pages) {
    if (start < 0 || end > step->context) return "a position is outside the context";
    if (end - start > step->rows[0] - done->row) return "its spans hold more than its tokens";
    for (int32_t position = start; position < end; position++, done->row++) {
        if (position == start || position % (pages ? PAGE : ENCODER_RUN) == 0)
            step->runs[step->run_count++] = (Run){pages, done->row, position, 0, done->wanted, 0, end};
        Run *run = &step->runs[step->run_count - 1];
        run->length++;
        step->positions[done->row] = position;
        if (done->wanted < step->rows[1] && step->wanted[done->wanted] == done->row) run->wanted++, done->wanted++;
    }
    return NULL;
}

static const char *check_complete(const Step *step, Progress done) {
    if (done.row < step->rows[0]) return "its spans hold fewer than its tokens";
    return done.wanted == step->rows[1] ? NULL : "the wanted rows are not among its tokens, in rising order";
}

// A decoder's goes on with each span's start, length, page count and pages.
EXPORT const char *read_plan(Step *step, const int32_t *plan, int64_t size) {
    Progress done = {0};
    const char *fault = read_tokens(step, plan);
    if (fault) return fault;
    for (const int32_t *span = step->wanted + step->rows[1]; span < plan + size; span += 3 + span[2]) {
        const int64_t start = span[0], end = start + span[1];
        if ((fault = add_span(step, &done, start, end, span + 3))) return fault;
        if (span[2] < divide_up(end, PAGE)) return "a span has too few pages";
        if (!all_below(span + 3, span[2], step->cache_pages)) return "a page is outside the cache";
    }
    return check_complete(step, done);
}

// An encoder's goes on with each token's segment, and then each sequence's length.
EXPORT const char *read_encoder_plan(Step *step, const int32_t *plan, int64_t size) {
    Progress done = {0};
    const char *fault = read_tokens(step, plan);
    if (fault) return fault;
    step->segments = step->wanted + step->rows[1];
    if (step->segment_count && !all_below(step->segments, step->rows[0], step->segment_count))
        return "a segment is not one of the model's";
    for (const int32_t *length = step->segments + step->rows[0]; length < plan + size; length++)
        if ((fault = add_span(step, &done, 0, *length, NULL))) return fault;
    return check_complete(step, done);
}
