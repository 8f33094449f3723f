// Attention over whole sequences, forward and backward, a block of queries at a time. No mask or scores are kept.
#include <math.h>
#include <omp.h>

#include "elements.h"
#include "functions.h"
#include "tile.h"

#define BLOCK (LANES == 8 ? 48 : 32)  // A multiple of both sides of a tile.

// Each Matrix is [tokens, heads * head_size], in fp32 or `bf16`. A query sees the keys from its `first` up to itself.
typedef struct {
    Matrix query, key, value, output, output_gradient, query_gradient, key_gradient, value_gradient;
    float *log_sums;  // [sequences, heads, length], to base 2.
    const int32_t *first;  // [sequences, length], never falling.
    float *scratch;
    int64_t sequences, length, heads, kv_heads, head_size, threads, bf16;
    float scale;
} Attention;

// One thread's copies of one head, filled up with zeros to whole tiles.
typedef struct {
    Matrix keys, values, key_sums, value_sums, queries, slopes, result, scores, score_slopes;
    float *key_panels, *value_panels;
} Work;

static int64_t lay_out(Work *work, float *scratch, int64_t length, int64_t head_size) {
    const int64_t keys = round_up(length, BLOCK), width = round_up(head_size, TILE_COLUMNS);
    const int64_t score_row = keys + 16;  // Off a power of two, so that the rows share no cache set.
    int64_t used = 0;
#define TAKE(rows, row) (used += (rows) * (row), (Matrix){scratch ? scratch + used - (rows) * (row) : NULL, row, 1})
    work->keys = TAKE(keys, width), work->values = TAKE(keys, width);
    work->key_sums = TAKE(keys, width), work->value_sums = TAKE(keys, width);
    work->key_panels = TAKE(keys, width).values, work->value_panels = TAKE(keys, width).values;
    work->queries = TAKE(BLOCK, width), work->slopes = TAKE(BLOCK, width), work->result = TAKE(BLOCK, width);
    work->scores = TAKE(BLOCK, score_row), work->score_slopes = TAKE(BLOCK, score_row);
    return used;
}

EXPORT int64_t attention_scratch(int64_t length, int64_t head_size) { return lay_out(&(Work){0}, NULL, length, head_size); }

static Work work_of(const Attention *job) {
    Work work;
    float *mine = job->scratch + omp_get_thread_num() * attention_scratch(job->length, job->head_size);
    lay_out(&work, mine, job->length, job->head_size);
    return work;
}

static void clear(Matrix matrix, int64_t rows) { memset(matrix.values, 0, rows * matrix.row * sizeof(float)); }

// Copies one head of some tokens, times `factor`, and fills up with zeros.
static void take(const Attention *job, Matrix source, int64_t token, int64_t head, int64_t rows, float factor,
                 Matrix target) {
    const int64_t size = job->head_size;
    if (size < target.row || rows % BLOCK) clear(target, round_up(rows, BLOCK));
    for (int64_t i = 0; i < rows; i++) {
        const int64_t start = (token + i) * source.row + head * size;
        prefetch_bytes(part(source, job->bf16, token + i + 8, head * size).values, size * (job->bf16 ? 2 : 4));
        for (int64_t j = 0; j < size; j += LANES)
            store(from(target, i, j).values, read_at(source.values, start + j, size - j, job->bf16, 0) * factor);
    }
}

static void give(const Attention *job, Matrix source, int64_t rows, float factor, Matrix target, int64_t token,
                 int64_t head) {
    const int64_t size = job->head_size;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < size; j += LANES)
            write_at(target.values, (token + i) * target.row + head * size + j, size - j, job->bf16,
                     load(from(source, i, j).values) * factor);
}

// c = a b, or c += a b, on whole tiles. The next TILE_COLUMNS of b lie `panel` floats further on.
static __attribute__((noinline)) void multiply(Matrix a, Matrix b, int64_t panel, int64_t rows, int64_t depth,
                                               int64_t columns, bool add, Matrix c) {
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS, b.values += panel)
        for (int64_t i = 0; i < rows; i += TILE_ROWS)
            multiply_tile(false, from(a, i, 0), b, depth, add ? from(c, i, j) : (Matrix){0}, from(c, i, j));
}

// Some queries, and the whole blocks of keys that any of them sees.
typedef struct {
    int64_t start, rows, first_key, keys;
    const int32_t *first;
} Block;

static Block block_at(const Attention *job, int64_t sequence, int64_t start) {
    const int32_t *first = job->first + sequence * job->length + start;
    const int64_t first_key = first[0] / BLOCK * BLOCK;
    return (Block){start, smaller(BLOCK, job->length - start), first_key, start + BLOCK - first_key, first};
}

static void score(const Attention *job, Block block, Matrix rows, float *panels, Matrix scores) {
    const Matrix keys = {panels + block.first_key * job->head_size, TILE_COLUMNS, 1};
    multiply(rows, keys, TILE_COLUMNS * job->head_size, block.rows, job->head_size, block.keys, false, scores);
}

static void hide_unseen(Block block, int64_t row, float *scores) {
    for (int64_t j = 0; j < block.first[row] - block.first_key; j++) scores[j] = -INFINITY;
    for (int64_t j = block.start + row + 1 - block.first_key; j < block.keys; j++) scores[j] = -INFINITY;
}

static void pack_keys(const Attention *job, Matrix source, int64_t token, int64_t kv, Matrix rows, float *panels) {
    take(job, source, token, kv, job->length, 1, rows);
    if (panels) pack_panels(transposed(rows), job->head_size, round_up(job->length, BLOCK), panels);
}

static void forward(const Attention *job, Work work, int64_t sequence, int64_t head) {
    const int64_t size = job->head_size, token = sequence * job->length, kv = head / (job->heads / job->kv_heads);
    float *log_sums = job->log_sums + (sequence * job->heads + head) * job->length;
    pack_keys(job, job->key, token, kv, work.keys, work.key_panels);
    pack_keys(job, job->value, token, kv, work.values, NULL);
    for (int64_t start = 0; start < job->length; start += BLOCK) {
        const Block block = block_at(job, sequence, start);
        take(job, job->query, token + start, head, block.rows, job->scale * LOG2_E, work.queries);
        score(job, block, work.queries, work.key_panels, work.scores);
        float sums[BLOCK];
        for (int64_t i = 0; i < block.rows; i++) {
            float *scores = from(work.scores, i, 0).values;
            hide_unseen(block, i, scores);
            Floats top = splat(-INFINITY), sum = {0};
            for (int64_t j = 0; j < block.keys; j += LANES) top = maximum(top, load(scores + j));
            top = max_lanes(top);
            for (int64_t j = 0; j < block.keys; j += LANES) {
                const Floats weight = power_of_two(load(scores + j) - top);
                store(scores + j, weight);
                sum += weight;
            }
            sums[i] = sum_lanes(sum)[0];
            log_sums[start + i] = top[0] + log2f(sums[i]);
        }
        multiply(work.scores, from(work.values, block.first_key, 0), TILE_COLUMNS, block.rows, block.keys, size, false,
                 work.result);
        for (int64_t i = 0; i < block.rows; i++)
            give(job, from(work.result, i, 0), 1, 1 / sums[i], job->output, token + start + i, head);
    }
}

static float dot(const float *a, const float *b, int64_t count) {
    Floats sums = {0};
    for (int64_t j = 0; j < count; j += LANES) sums = multiply_add(load(a + j), load(b + j), sums);
    return sum_lanes(sums)[0];
}

static void backward_block(const Attention *job, Work work, int64_t sequence, int64_t head, Block block) {
    const int64_t size = job->head_size, token = sequence * job->length + block.start;
    const float *log_sums = job->log_sums + (sequence * job->heads + head) * job->length + block.start;
    take(job, job->query, token, head, block.rows, job->scale * LOG2_E, work.queries);
    take(job, job->output_gradient, token, head, block.rows, 1, work.slopes);
    take(job, job->output, token, head, block.rows, 1, work.result);
    score(job, block, work.queries, work.key_panels, work.scores);
    score(job, block, work.slopes, work.value_panels, work.score_slopes);
    for (int64_t i = 0; i < block.rows; i++) {
        float *scores = from(work.scores, i, 0).values, *slopes = from(work.score_slopes, i, 0).values;
        const float mean = dot(from(work.slopes, i, 0).values, from(work.result, i, 0).values, work.result.row);
        hide_unseen(block, i, scores);
        for (int64_t j = 0; j < block.keys; j += LANES) {
            const Floats weight = power_of_two(load(scores + j) - log_sums[i]);
            store(scores + j, weight);
            store(slopes + j, weight * (load(slopes + j) - mean));
        }
    }
    multiply(work.score_slopes, from(work.keys, block.first_key, 0), TILE_COLUMNS, block.rows, block.keys, size, false,
             work.result);
    give(job, work.result, block.rows, job->scale, job->query_gradient, token, head);
    multiply(transposed(work.score_slopes), work.queries, TILE_COLUMNS, block.keys, block.rows, size, true,
             from(work.key_sums, block.first_key, 0));
    multiply(transposed(work.scores), work.slopes, TILE_COLUMNS, block.keys, block.rows, size, true,
             from(work.value_sums, block.first_key, 0));
}

static void backward(const Attention *job, Work work, int64_t sequence, int64_t kv) {
    const int64_t token = sequence * job->length, group = job->heads / job->kv_heads;
    pack_keys(job, job->key, token, kv, work.keys, work.key_panels);
    pack_keys(job, job->value, token, kv, work.values, work.value_panels);
    clear(work.key_sums, round_up(job->length, BLOCK));
    clear(work.value_sums, round_up(job->length, BLOCK));
    for (int64_t head = kv * group; head < (kv + 1) * group; head++)
        for (int64_t start = 0; start < job->length; start += BLOCK)
            backward_block(job, work, sequence, head, block_at(job, sequence, start));
    give(job, work.key_sums, job->length, 1 / LOG2_E, job->key_gradient, token, kv);
    give(job, work.value_sums, job->length, 1, job->value_gradient, token, kv);
}

static bool worth_threads(const Attention *job) {
    return job->sequences * job->heads * job->length * job->length * job->head_size > WORTH_THREADS;
}

EXPORT void attention_forward(const Attention *job) {
#pragma omp parallel for num_threads(job->threads) schedule(dynamic) if (worth_threads(job))
    for (int64_t task = 0; task < job->sequences * job->heads; task++)
        forward(job, work_of(job), task / job->heads, task % job->heads);
}

EXPORT void attention_backward(const Attention *job) {
#pragma omp parallel for num_threads(job->threads) schedule(dynamic) if (worth_threads(job))
    for (int64_t task = 0; task < job->sequences * job->kv_heads; task++)
        backward(job, work_of(job), task / job->kv_heads, task % job->kv_heads);
}
