// Causal attention over the paged cache. A task is one run of tokens under one KV head, with all its query heads.
#include "attention.h"

#include <math.h>

#include "encode.h"
#include "functions.h"
#include "tile.h"

#define QUERY_ROWS (4 * TILE_ROWS)
#define PREFETCH_BLOCKS 128  // As many as the L2 cache is sure to hold.
#define WIDEST (MAX_VECTORS * LANES)

// The KV blocks that a task reads.
typedef struct {
    const Attention *attention;
    const int32_t *block_table;
    int64_t count, first_position, kv_head;
} KvRange;

// Working rows for up to QUERY_ROWS queries. `heads` holds the queries, and later the outputs.
typedef struct {
    float *heads, *scores;
    int64_t head_stride, score_stride;
} Work;

INLINE int64_t head_stride(int64_t head_size) { return round_up(head_size, WIDEST); }
INLINE int64_t score_stride(int64_t blocks) { return round_up(blocks * KV_BLOCK_SIZE, WIDEST) + KV_BLOCK_SIZE; }

EXPORT int64_t attention_scratch_bytes(int64_t head_size, int64_t context) {
    return QUERY_ROWS * (head_stride(head_size) + score_stride(divide_up(context, KV_BLOCK_SIZE))) * sizeof(float);
}

INLINE KvRange kv_range_of(const Attention *attention, const Step *step, int64_t task) {
    const Run *run = &step->runs[task % step->run_count];
    const int64_t first = larger(0, run->position - attention->window + 1) / KV_BLOCK_SIZE;
    return (KvRange){attention, run->block_table + first, run->position / KV_BLOCK_SIZE + 1 - first,
                     first * KV_BLOCK_SIZE, task / step->run_count};
}

// Beyond the last block, this repeats the last.
INLINE const uint8_t *keys_at(Format format, const KvRange *kv, int64_t block) {
    return keys_of(format, kv->attention, kv->block_table[smaller(block, kv->count - 1)], kv->kv_head);
}

INLINE void score_tile(int rows, Format format, const KvRange *kv, const Work *work, int first, const KvRange *ahead) {
    const int64_t words = padded_head(kv->attention) / weights_per_word(format), tokens = kv->count * KV_BLOCK_SIZE;
    const uint32_t *queries = (const uint32_t *)work->heads + first * work->head_stride;
    for (int64_t start = 0; start < tokens; start += tile_vectors(rows) * LANES) {
        const uint8_t *columns[MAX_VECTORS], *later[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) {
            const uint64_t token = start + vector * LANES;
            columns[vector] = keys_at(format, kv, token / KV_BLOCK_SIZE) + token % KV_BLOCK_SIZE * 4;
            later[vector] = keys_at(format, ahead ? ahead : kv, token / KV_BLOCK_SIZE);
        }
        Tile tile;
        EACH_SUM(rows, row, vector) tile.sums[row][vector] = splat(0);
        for (int64_t word = 0; word < words; word++) {
            if (ahead)
                UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector += KV_BLOCK_SIZE / LANES)
                    prefetch(later[vector] + word * KV_BLOCK_SIZE * 4);
            multiply_word(rows, format, &tile, columns, word * KV_BLOCK_SIZE * 4, queries + word * parts_of(format),
                          work->head_stride);
        }
        float *scores = work->scores + first * work->score_stride + start;
        EACH_SUM(rows, row, vector)
            store(scores + row * work->score_stride + vector * LANES, take_sum(tile.sums[row][vector]));
    }
}

INLINE void value_tile(int rows, Format format, const KvRange *kv, const Work *work, int first, const KvRange *ahead) {
    const int64_t size = padded_head(kv->attention), words = KV_BLOCK_SIZE / weights_per_word(format);
    const int64_t bytes = block_bytes(format, kv->attention);
    const uint32_t *weights = (const uint32_t *)work->scores + first * work->score_stride;
    for (int64_t start = 0; start < size; start += tile_vectors(rows) * LANES) {
        Tile tile;
        EACH_SUM(rows, row, vector) tile.sums[row][vector] = splat(0);
        for (int64_t block = 0; block < kv->count; block++) {
            const uint8_t *values = keys_at(format, kv, block) + bytes, *columns[MAX_VECTORS];
            const uint8_t *later = keys_at(format, ahead ? ahead : kv, block) + bytes + start * 4;
            UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++)
                columns[vector] = values + smaller(start + vector * LANES, size - LANES) * 4;
            NOT_UNROLLED for (int64_t word = 0; word < words; word++) {
                if (ahead)
                    UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector += KV_BLOCK_SIZE / LANES)
                        prefetch(later + (word * size + vector * LANES) * 4);
                multiply_word(rows, format, &tile, columns, word * size * 4,
                              weights + (block * words + word) * parts_of(format), work->score_stride);
            }
        }
        float *out = work->heads + first * work->head_stride + start;
        EACH_SUM(rows, row, vector)
            store(out + row * work->head_stride + vector * LANES, take_sum(tile.sums[row][vector]));
    }
}

// Keeps the scores of the tokens from `oldest` to `newest`, which is in the last block.
INLINE void mask_scores(float *scores, int32_t tokens, int32_t oldest, int32_t newest) {
    for (int32_t token = 0; token < oldest; token++) scores[token] = -INFINITY;
    for (int32_t start = tokens - KV_BLOCK_SIZE; start < tokens; start += LANES)
        store(scores + start, choose(lane_numbers() + start > newest, splat(-INFINITY), load(scores + start)));
}

// Exponentiates scores in place, and gives 1 / each row's sum. A token's lane depends only on its position, so the
// order of that sum is fixed.
INLINE void softmax(int rows, Format format, float *scores, int64_t stride, int64_t tokens, float scale, float *gains) {
    Floats tops[TILE_ROWS], totals[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) tops[row] = splat(-INFINITY), totals[row] = splat(0);
    for (int64_t start = 0; start < tokens; start += LANES)
        UNROLLED for (int row = 0; row < rows; row++)
            tops[row] = maximum(tops[row], load(scores + row * stride + start));
    UNROLLED for (int row = 0; row < rows; row++) tops[row] = max_lanes(tops[row]);
    for (int64_t start = 0; start < tokens; start += LANES)
        UNROLLED for (int row = 0; row < rows; row++) {
            Floats exponents = (load(scores + row * stride + start) - tops[row]) * (scale * LOG2_E);
            Floats weights = format == FP32 ? power_of_two(exponents) : rough_power_of_two(exponents);
            totals[row] += weights;
            store_floating(format, scores + row * stride, start, weights);
        }
    UNROLLED for (int row = 0; row < rows; row++) gains[row] = 1 / sum_lanes(totals[row])[0];
}

INLINE void write_head(const float *head, int64_t size, float gain, float *out) {
    int64_t feature = 0;
    for (; feature + LANES <= size; feature += LANES) store(out + feature, load(head + feature) * gain);
    for (; feature < size; feature++) out[feature] = head[feature] * gain;
}

// A run's queries are numbered token by token, and within a token head by head.
INLINE void attend_queries(Format format, const KvRange *kv, const Work *work, const Run *run, int first, int count,
                           const KvRange *ahead) {
    const Attention *attention = kv->attention;
    const int group = attention->heads / attention->kv_heads;
    struct {
        int token, head;
    } queries[QUERY_ROWS];
    float gains[QUERY_ROWS];
    for (int row = 0, token = first / group, head = first % group; row < count; row++) {
        queries[row].token = token, queries[row].head = kv->kv_head * group + head;
        if (++head == group) head = 0, token++;
        float *query = work->heads + row * work->head_stride;
        copy_head(attention, run->first_row + queries[row].token, queries[row].head, true, query);
        if (input_bits(format) < 32)
            for (int64_t feature = 0; feature < padded_head(attention); feature += LANES)
                store_floating(format, query, feature, load(query + feature));
    }
    for (int row = 0, rows; row < count; row += rows) {
        rows = next_tile_rows(count - row);
        WITH_ROWS(rows, score_tile, format, kv, work, row, row ? NULL : ahead);
        for (int each = row; each < row + rows; each++) {
            const int64_t newest = run->position + queries[each].token - kv->first_position;
            mask_scores(work->scores + each * work->score_stride, kv->count * KV_BLOCK_SIZE,
                        newest - attention->window + 1, newest);
        }
        WITH_ROWS(rows, softmax, format, work->scores + row * work->score_stride, work->score_stride,
                  kv->count * KV_BLOCK_SIZE, attention->scale, gains + row);
        WITH_ROWS(rows, value_tile, format, kv, work, row, row ? NULL : ahead);
    }
    for (int row = 0; row < count; row++)
        write_head(work->heads + row * work->head_stride, attention->head_size, gains[row],
                   row_of(&attention->output, run->first_row + queries[row].token) +
                       queries[row].head * attention->head_size);
}

INLINE void attend_runs(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t tasks = attention->kv_heads * step->run_count;
    const int64_t group = attention->heads / attention->kv_heads;
    Work work = {.heads = scratch_of(thread, &attention->scratch), .head_stride = head_stride(attention->head_size)};
    work.scores = work.heads + QUERY_ROWS * work.head_stride;
    for (int64_t task; next_task(thread, tasks, &task);) {
        const Run *run = &step->runs[task % step->run_count];
        if (attention->selected && !run->num_selected) continue;
        const KvRange kv = kv_range_of(attention, step, task), next = kv_range_of(attention, step, (task + 1) % tasks);
        // The next run of the same prompt reads what this one has just brought in.
        const bool cold = task + 1 != range_end(thread, tasks) &&
                          (next.block_table != kv.block_table || next.kv_head != kv.kv_head);
        if (task == range_start(thread, tasks))  // No earlier task has prefetched this one.
            for (int64_t block = 0; block < smaller(kv.count, PREFETCH_BLOCKS); block++)
                prefetch_bytes(keys_at(format, &kv, block), 2 * block_bytes(format, attention));
        const int queries = run->length * group;
        const Run *next_run = &step->runs[(task + 1) % step->run_count];
        prefetch_heads(attention, next_run, next.kv_head * group, group);
        work.score_stride = score_stride(kv.count);
        for (int first = 0; first < queries; first += QUERY_ROWS)
            attend_queries(format, &kv, &work, run, first, smaller(QUERY_ROWS, queries - first),
                           cold && !first ? &next : NULL);
    }
}

EXPORT void attend(Thread *thread, const Attention *attention) {
    if (attention->format == FP32) attend_runs(FP32, thread, attention);
    else attend_runs(BF16, thread, attention);
}
