#include "step.h"

static bool all_below(const int32_t *values, int64_t count, int64_t limit) {
    bool inside = true;
    for (int64_t index = 0; index < count; index++) inside &= values[index] >= 0 && values[index] < limit;
    return inside;
}

// `plan` is the token count, the wanted count, the ids, the wanted rows, and then each span's start, length, page count
// and pages. It must outlive the step. Returns NULL, or why the plan would reach outside the buffers.
EXPORT const char *read_plan(Step *step, const int32_t *plan, int64_t size) {
    const int64_t tokens = step->rows[0] = plan[0], wanted = step->rows[1] = plan[1];
    if (tokens > step->max_tokens || wanted > tokens) return "it has too many tokens";
    step->ids = plan + 2, step->wanted = step->ids + tokens, step->run_count = 0;
    if (!all_below(step->ids, tokens, step->vocabulary)) return "a token is outside the vocabulary";
    int32_t row = 0, next_wanted = 0;
    for (const int32_t *span = step->wanted + wanted; span < plan + size; span += 3 + span[2]) {
        const int64_t start = span[0], end = start + span[1];
        if (start < 0 || end > step->context) return "a position is outside the context";
        if (end - start > tokens - row) return "its spans hold more than its tokens";
        if (span[2] < divide_up(end, PAGE)) return "a span has too few pages";
        if (!all_below(span + 3, span[2], step->cache_pages)) return "a page is outside the cache";
        for (int32_t position = start; position < end; position++, row++) {
            if (position == start || position % PAGE == 0)
                step->runs[step->run_count++] = (Run){span + 3, row, position, 0, false};
            step->runs[step->run_count - 1].length++;
            step->positions[row] = position;
            if (next_wanted < wanted && step->wanted[next_wanted] == row)
                step->runs[step->run_count - 1].wanted = true, next_wanted++;
        }
    }
    if (row < tokens) return "its spans hold fewer than its tokens";
    return next_wanted == wanted ? NULL : "the wanted rows are not among its tokens, in rising order";
}
