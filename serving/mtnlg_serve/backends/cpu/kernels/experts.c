// A mixture of experts, but for its matmuls: routing in fp32, grouping the tokens, and summing their outputs.
#include <math.h>

#include "encode.h"
#include "matmul/chunks.h"
#include "step.h"

#define SCORED_AT_ONCE 4  // Rows of the router.

typedef struct {
    Rows input;
    int64_t selected;
    const float *router;  // A row for each expert, as wide as the padded input, and SCORED_AT_ONCE - 1 more.
    int64_t experts, top_k, renormalize;
    int64_t first_own, own;  // This rank's experts.
    Rows scores;
    int32_t *chosen;  // For each pair, the likeliest of a token first.
    float *weights;
    int32_t *sorted_rows;  // Each pair's place among the sorted ones; -1 if another rank has its expert.
    int32_t *next_rows;    // For each of this rank's experts.
    ExpertChunks *groups;
    int64_t panels;  // Of one encoded row.
    const Panel *token_panels;
    Panel *pair_panels;
    Rows pair_outputs, output;
    double scale;
    int64_t accumulate;
} Experts;

EXPORT void score_experts(Thread *thread, const Experts *experts) {
    const int64_t width = round_up(experts->input.width, STRIP), per_row = divide_up(experts->experts, SCORED_AT_ONCE);
    EACH_IN_RANGE(thread, thread->step->rows[experts->selected] * per_row, task) {
        const int64_t row = task / per_row, first = task % per_row * SCORED_AT_ONCE;
        const float *input = row_of(&experts->input, row), *router = experts->router + first * width;
        Floats sums[SCORED_AT_ONCE] = {0};
        for (int64_t column = 0; column < width; column += LANES)
            UNROLLED for (int each = 0; each < SCORED_AT_ONCE; each++)
                sums[each] = multiply_add(load(input + column), load(router + each * width + column), sums[each]);
        UNROLLED for (int each = 0; each < SCORED_AT_ONCE; each++)
            row_of(&experts->scores, row)[first + each] = sum_lanes(sums[each])[0];
    }
}

// An insertion sort, in which the lowest number wins a tie. Scores of NaN still choose different experts.
static void find_top(const float *scores, int64_t count, int64_t top_k, int32_t *chosen) {
    for (int32_t expert = 0; expert < count; expert++) {
        int64_t place = smaller(expert, top_k);
        for (; place > 0 && scores[expert] > scores[chosen[place - 1]]; place--)
            if (place < top_k) chosen[place] = chosen[place - 1];
        if (place < top_k) chosen[place] = expert;
    }
}

EXPORT void choose_experts(Thread *thread, const Experts *experts) {
    const int64_t top_k = experts->top_k;
    EACH_IN_RANGE(thread, thread->step->rows[experts->selected], row) {
        const float *scores = row_of(&experts->scores, row);
        int32_t *chosen = experts->chosen + row * top_k;
        float *weights = experts->weights + row * top_k, total = 0;
        find_top(scores, experts->experts, top_k, chosen);
        const float top = scores[chosen[0]];
        for (int64_t each = 0; each < top_k; each++) weights[each] = expf(scores[chosen[each]] - top);
        if (experts->renormalize)
            for (int64_t each = 0; each < top_k; each++) total += weights[each];
        else
            for (int64_t expert = 0; expert < experts->experts; expert++) total += expf(scores[expert] - top);
        for (int64_t each = 0; each < top_k; each++) weights[each] *= (float)experts->scale / total;
    }
}

// A counting sort, too little work to share. An expert with no token gets no chunk, so its weights are never read.
EXPORT void sort_pairs(Thread *thread, const Experts *experts) {
    if (thread->index) return;
    const int64_t pairs = thread->step->rows[experts->selected] * experts->top_k;
    int32_t *next_rows = memset(experts->next_rows, 0, experts->own * sizeof(int32_t));
    for (int64_t pair = 0; pair < pairs; pair++) {
        const uint64_t own = experts->chosen[pair] - experts->first_own;
        if (own < (uint64_t)experts->own) next_rows[own]++;
    }
    ExpertChunks *groups = experts->groups;
    groups->pairs = groups->count = 0;
    for (int32_t expert = 0; expert < experts->own; expert++) {
        const int64_t rows = next_rows[expert], chunks = divide_up(rows, CHUNK_ROWS);
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            const int64_t first = chunk_start(rows, chunks, chunk), end = chunk_start(rows, chunks, chunk + 1);
            groups->chunks[groups->count++] = (ExpertChunk){expert, groups->pairs + first, end - first};
        }
        next_rows[expert] = groups->pairs;
        groups->pairs += rows;
    }
    for (int64_t pair = 0; pair < pairs; pair++) {
        const uint64_t own = experts->chosen[pair] - experts->first_own;
        experts->sorted_rows[pair] = own < (uint64_t)experts->own ? next_rows[own]++ : -1;
    }
}

// A token is encoded once, and copied for each of its experts.
EXPORT void gather_pairs(Thread *thread, const Experts *experts) {
    const int64_t rows = thread->step->rows[experts->selected], top_k = experts->top_k;
    EACH_IN_RANGE(thread, experts->panels * rows, index) {
        const int32_t *sorted = experts->sorted_rows + index % rows * top_k;
        Panel *panels = experts->pair_panels + index / rows * experts->groups->pairs;
        for (int64_t each = 0; each < top_k; each++)
            if (sorted[each] >= 0) panels[sorted[each]] = experts->token_panels[index];
    }
}

// In routing order, which does not depend on the other tokens of the step.
EXPORT void combine_experts(Thread *thread, const Experts *shared) {
    const Experts experts = *shared;
    const int64_t strips = divide_up(experts.pair_outputs.width, STRIP);
    EACH_IN_RANGE(thread, thread->step->rows[experts.selected] * strips, task) {
        const int64_t row = task / strips, column = task % strips * STRIP;
        Floats sums[STRIP_VECTORS] = {0};
        for (int64_t pair = row * experts.top_k; pair < (row + 1) * experts.top_k; pair++) {
            if (experts.sorted_rows[pair] < 0) continue;
            const float *output = row_of(&experts.pair_outputs, experts.sorted_rows[pair]) + column;
            const Floats weight = splat(experts.weights[pair]);
            prefetch_bytes(output + 2 * STRIP, STRIP * sizeof(float));
            UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++)
                sums[vector] = multiply_add(load(output + vector * LANES), weight, sums[vector]);
        }
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) {
            float *target = row_of(&experts.output, row) + column + vector * LANES;
            store(target, experts.accumulate ? load(target) + sums[vector] : sums[vector]);
        }
    }
}
