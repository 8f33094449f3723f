// Fused causal attention, forward and backward, a block of queries at a time. No mask or scores are stored.
#include <math.h>
#include <omp.h>

#include "attention_matmuls.h"
#include "dropout.h"
#include "elements.h"
#include "functions.h"

// Each Matrix is [tokens, heads * head_size], in fp32 or `bf16`. A query sees the keys from its `first` up to itself.
typedef struct {
    Matrix query, key, value, output, grad_output, grad_query, grad_key, grad_value;
    float *logsumexp;  // [sequences, heads, length], to base 2.
    const int32_t *first;  // [sequences, length], non-decreasing.
    const float *slopes;  // ALiBi's, for each head; or NULL.
    float *scratch;
    int64_t sequences, length, heads, kv_heads, head_size, threads, bf16;
    float scale;
    Dropout dropout;
} Attention;

// One thread's copies of one head, filled up with zeros to whole tiles.
typedef struct {
    Matrix keys, values, key_grads, value_grads, queries, grads, result, scores, score_grads;
    float *key_panels, *value_panels;
    float *words;  // Only for bf16: see attention_matmuls.h.
} Work;

static int64_t carve_scratch(Work *work, float *scratch, int64_t length, int64_t head_size) {
    const int64_t keys = round_up(length, BLOCK), width = round_up(head_size, TILE_COLUMNS);
    const int64_t score_row = keys + 16;  // Off a power of two, so that the rows share no cache set.
    int64_t used = 0;
#define TAKE(rows, row) (used += (rows) * (row), (Matrix){scratch ? scratch + used - (rows) * (row) : NULL, row, 1})
    work->keys = TAKE(keys, width), work->values = TAKE(keys, width);
    work->key_grads = TAKE(keys, width), work->value_grads = TAKE(keys, width);
    work->key_panels = TAKE(keys, width).values, work->value_panels = TAKE(keys, width).values;
    work->queries = TAKE(BLOCK, width), work->grads = TAKE(BLOCK, width), work->result = TAKE(BLOCK, width);
    work->scores = TAKE(BLOCK, score_row), work->score_grads = TAKE(BLOCK, score_row);
    work->words = TAKE(BLOCK, larger(keys, width) / 2 + 16).values;
    return used;
}

EXPORT int64_t attention_scratch(int64_t length, int64_t head_size) { return carve_scratch(&(Work){0}, NULL, length, head_size); }

static Work work_of(const Attention *args) {
    Work work;
    float *mine = args->scratch + omp_get_thread_num() * attention_scratch(args->length, args->head_size);
    carve_scratch(&work, mine, args->length, args->head_size);
    if (!args->bf16) work.words = NULL;
    return work;
}

static void clear(Matrix matrix, int64_t rows) { memset(matrix.values, 0, rows * matrix.row * sizeof(float)); }

// Copies one head of some tokens, times `factor`, and fills up with zeros.
static void load_head(const Attention *args, Matrix source, int64_t token, int64_t head, int64_t rows, float factor,
                 Matrix target) {
    const int64_t size = args->head_size;
    if (size < target.row || rows % BLOCK) clear(target, round_up(rows, BLOCK));
    for (int64_t i = 0; i < rows; i++) {
        const int64_t start = (token + i) * source.row + head * size;
        prefetch_bytes(part(source, args->bf16, token + i + 8, head * size).values, size * (args->bf16 ? 2 : 4));
        for (int64_t j = 0; j < size; j += LANES)
            store(from(target, i, j).values, read_at(source.values, start + j, size - j, args->bf16, 0) * factor);
    }
}

static void store_head(const Attention *args, Matrix source, int64_t rows, float factor, Matrix target, int64_t token,
                 int64_t head) {
    const int64_t size = args->head_size;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < size; j += LANES)
            write_at(target.values, (token + i) * target.row + head * size + j, size - j, args->bf16,
                     load(from(source, i, j).values) * factor);
}

// Some queries, and the whole blocks of keys that any of them sees.
typedef struct {
    int64_t start, rows, first_key, keys;
    const int32_t *first;
} Block;

static Block block_at(const Attention *args, int64_t sequence, int64_t start) {
    const int32_t *first = args->first + sequence * args->length + start;
    const int64_t first_key = first[0] / BLOCK * BLOCK;
    return (Block){start, smaller(BLOCK, args->length - start), first_key, start + BLOCK - first_key, first};
}

static void score(const Attention *args, float *words, Block block, Matrix rows, float *panels, Matrix scores) {
    const int64_t depth = panel_depth(words, args->head_size);
    const Matrix keys = {panels + block.first_key * depth, TILE_COLUMNS, 1};
    multiply(words, rows, keys, TILE_COLUMNS * depth, block.rows, args->head_size, block.keys, false, scores);
}

// Scores are in powers of two. The queries take the factor, except on AMX, where that would round them twice.
INLINE float query_gain(const Attention *args, Work work) { return on_amx(work.words) ? 1 : args->scale * LOG2_E; }
INLINE float score_gain(const Attention *args, Work work) { return on_amx(work.words) ? args->scale * LOG2_E : 1; }

static void mask_scores(Block block, int64_t row, float *scores) {
    for (int64_t j = 0; j < block.first[row] - block.first_key; j++) scores[j] = -INFINITY;
    for (int64_t j = block.start + row + 1 - block.first_key; j < block.keys; j++) scores[j] = -INFINITY;
}

// The scores are yet to be multiplied by `gain`.
static void add_alibi(Block block, int64_t row, float slope, float gain, float *scores) {
    const int64_t own = block.start + row - block.first_key;
    const Floats step = splat(slope * LOG2_E / gain);
    for (int64_t j = 0; j < block.keys; j += LANES)
        store(scores + j, multiply_add(to_floats(lane_numbers() + (int32_t)(j - own)), step, load(scores + j)));
}

static void drop_weights(Dropout dropout, Block block, int64_t token, int64_t head, float *weights) {
    const uint64_t state = row_state(&dropout, token, head);
    for (int64_t j = 0; j < block.keys; j += LANES)
        store(weights + j, load(weights + j) * dropout_factors(&dropout, state, block.first_key + j));
}

static void pack_keys(const Attention *args, float *words, Matrix source, int64_t token, int64_t kv, Matrix rows,
                      float *panels) {
    load_head(args, source, token, kv, args->length, 1, rows);
    if (panels) as_panels(words, rows, round_up(args->length, BLOCK), args->head_size, panels);
    as_right(words, rows, args->length);
}

static void forward(const Attention *args, Work work, int64_t sequence, int64_t head) {
    const int64_t size = args->head_size, token = sequence * args->length, kv = head / (args->heads / args->kv_heads);
    float *logsumexp = args->logsumexp + (sequence * args->heads + head) * args->length;
    const float gain = score_gain(args, work);
    pack_keys(args, work.words, args->key, token, kv, work.keys, work.key_panels);
    pack_keys(args, work.words, args->value, token, kv, work.values, NULL);
    for (int64_t start = 0; start < args->length; start += BLOCK) {
        const Block block = block_at(args, sequence, start);
        load_head(args, args->query, token + start, head, block.rows, query_gain(args, work), work.queries);
        score(args, work.words, block, work.queries, work.key_panels, work.scores);
        float sums[BLOCK];
        for (int64_t i = 0; i < block.rows; i++) {
            float *scores = from(work.scores, i, 0).values;
            if (args->slopes) add_alibi(block, i, args->slopes[head], gain, scores);
            mask_scores(block, i, scores);
            Floats top = splat(-INFINITY), sum = {0};
            for (int64_t j = 0; j < block.keys; j += LANES) top = maximum(top, load(scores + j));
            top = max_lanes(top) * gain;
            for (int64_t j = 0; j < block.keys; j += LANES) {
                const Floats weight = power_of_two(load(scores + j) * gain - top);
                store(scores + j, weight);
                sum += weight;
            }
            sums[i] = sum_lanes(sum)[0];
            logsumexp[start + i] = top[0] + log2f(sums[i]);
            if (args->dropout.seeds) drop_weights(args->dropout, block, token + start + i, head, scores);
        }
        multiply(work.words, work.scores, right_from(work.words, work.values, block.first_key), TILE_COLUMNS,
                 block.rows, block.keys, size, false, work.result);
        for (int64_t i = 0; i < block.rows; i++)
            store_head(args, from(work.result, i, 0), 1, 1 / sums[i], args->output, token + start + i, head);
    }
}

static float dot(const float *a, const float *b, int64_t count) {
    Floats sums = {0};
    for (int64_t j = 0; j < count; j += LANES) sums = multiply_add(load(a + j), load(b + j), sums);
    return sum_lanes(sums)[0];
}

static void backward_block(const Attention *args, Work work, int64_t sequence, int64_t head, Block block) {
    const int64_t size = args->head_size, token = sequence * args->length + block.start;
    const float *logsumexp = args->logsumexp + (sequence * args->heads + head) * args->length + block.start;
    const float gain = score_gain(args, work);
    load_head(args, args->query, token, head, block.rows, query_gain(args, work), work.queries);
    load_head(args, args->grad_output, token, head, block.rows, 1, work.grads);
    load_head(args, args->output, token, head, block.rows, 1, work.result);
    score(args, work.words, block, work.queries, work.key_panels, work.scores);
    score(args, work.words, block, work.grads, work.value_panels, work.score_grads);
    for (int64_t i = 0; i < block.rows; i++) {
        float *scores = from(work.scores, i, 0).values, *grads = from(work.score_grads, i, 0).values;
        const float mean = dot(from(work.grads, i, 0).values, from(work.result, i, 0).values, work.result.row);
        if (args->slopes) add_alibi(block, i, args->slopes[head], gain, scores);
        mask_scores(block, i, scores);
        if (args->dropout.seeds) drop_weights(args->dropout, block, token + i, head, grads);
        for (int64_t j = 0; j < block.keys; j += LANES) {
            const Floats weight = power_of_two(load(scores + j) * gain - logsumexp[i]);
            store(scores + j, weight);
            store(grads + j, weight * (load(grads + j) - mean));
        }
        if (args->dropout.seeds) drop_weights(args->dropout, block, token + i, head, scores);
    }
    multiply(work.words, work.score_grads, right_from(work.words, work.keys, block.first_key), TILE_COLUMNS, block.rows,
             block.keys, size, false, work.result);
    store_head(args, work.result, block.rows, args->scale, args->grad_query, token, head);
    as_right(work.words, work.queries, BLOCK), as_right(work.words, work.grads, BLOCK);
    multiply(work.words, transposed(work.score_grads), work.queries, TILE_COLUMNS, block.keys, block.rows, size, true,
             from(work.key_grads, block.first_key, 0));
    multiply(work.words, transposed(work.scores), work.grads, TILE_COLUMNS, block.keys, block.rows, size, true,
             from(work.value_grads, block.first_key, 0));
}

static void backward(const Attention *args, Work work, int64_t sequence, int64_t kv) {
    const int64_t token = sequence * args->length, group = args->heads / args->kv_heads;
    pack_keys(args, work.words, args->key, token, kv, work.keys, work.key_panels);
    pack_keys(args, work.words, args->value, token, kv, work.values, work.value_panels);
    clear(work.key_grads, round_up(args->length, BLOCK));
    clear(work.value_grads, round_up(args->length, BLOCK));
    for (int64_t head = kv * group; head < (kv + 1) * group; head++)
        for (int64_t start = 0; start < args->length; start += BLOCK)
            backward_block(args, work, sequence, head, block_at(args, sequence, start));
    store_head(args, work.key_grads, args->length, score_gain(args, work) / LOG2_E, args->grad_key, token, kv);
    store_head(args, work.value_grads, args->length, 1, args->grad_value, token, kv);
}

static bool worth_threads(const Attention *args) {
    return args->sequences * args->heads * args->length * args->length * args->head_size > PARALLEL_THRESHOLD;
}

EXPORT void attention_forward(const Attention *args) {
#pragma omp parallel for num_threads(args->threads) schedule(dynamic) if (worth_threads(args))
    for (int64_t task = 0; task < args->sequences * args->heads; task++) {
        const AmxShapes shapes_before = amx_begin();
        forward(args, work_of(args), task / args->heads, task % args->heads);
        amx_end(shapes_before);
    }
}

EXPORT void attention_backward(const Attention *args) {
#pragma omp parallel for num_threads(args->threads) schedule(dynamic) if (worth_threads(args))
    for (int64_t task = 0; task < args->sequences * args->kv_heads; task++) {
        const AmxShapes shapes_before = amx_begin();
        backward(args, work_of(args), task / args->kv_heads, task % args->kv_heads);
        amx_end(shapes_before);
    }
}
