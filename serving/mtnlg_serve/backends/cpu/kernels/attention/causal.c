// Causal attention over the paged KV cache, as in FlashAttention: the context in chunks, with an online softmax.
//
// A task is consecutive runs of one sequence under one KV head, with all its query heads, so that each chunk of keys
// and values is loaded once for all of them. Scores are in powers of 2: the queries are scaled as they are read.
#include "softmax.h"

#define TASKS_PER_THREAD 8
#define OUTPUT_PADDING 64  // No tile has more features.

// The KV blocks that a task reads.
typedef struct {
    const int32_t *block_table;
    int64_t first, end, kv_head;
} KvRange;

// A thread's working memory. The rows of the queries and of their outputs follow it.
typedef struct {
    Query queries[MAX_QUERIES];
    float scores[AMX_ROWS * CHUNK];
    uint8_t tile_rows[MAX_QUERIES];
    int query_count, tile_count;
    uint32_t *words;
    float *outputs;
    uint8_t *gathered;
    int64_t output_stride;
} __attribute__((aligned(64))) Work;

EXPORT int64_t attention_scratch_bytes(int64_t head_size) {
    const int64_t rows = (MAX_QUERIES + AMX_ROWS) + MAX_QUERIES + CHUNK;
    return sizeof(Work) + rows * round_up(head_size, OUTPUT_PADDING) * sizeof(float);
}

INLINE Work *work_of(Thread *thread, const Attention *attention) {
    Work *work = scratch_of(thread, &attention->scratch);
    work->output_stride = round_up(attention->head_size, OUTPUT_PADDING);
    work->words = (uint32_t *)(work + 1);
    work->outputs = (float *)work->words + (MAX_QUERIES + AMX_ROWS) * work->output_stride;
    work->gathered = (uint8_t *)(work->outputs + MAX_QUERIES * work->output_stride);
    work->query_count = work->tile_count = 0;
    return work;
}

INLINE int64_t first_block_of(const Attention *attention, int64_t position) {
    return larger(0, position - attention->window + 1) / KV_BLOCK_SIZE;
}

INLINE void add_query(Format format, const Attention *attention, Work *work, int64_t row, int64_t head, int position) {
    const int64_t size = cached_size(format, attention->head_size), index = work->query_count++;
    const float scale = attention->scale * LOG2_E;
    float *values = work->outputs + index * work->output_stride;
    Query *query = &work->queries[index];
    // The top is finite, since a window may mask a query's whole first chunk.
    *query = (Query){.top = -1e37f, .position = position};
    if (attention->alibi_slopes) query->slope = attention->alibi_slopes[head];
    query->destination = row_of(&attention->output, row) + head * attention->head_size;
    read_head(format, attention, row, head, false, values);
    if (is_integer(format)) query->scale = scale * round_to_integers(values, size, operand_limit(format));
    Floats total = {0};
    for (int64_t feature = 0; feature < size; feature += LANES) {
        const Floats vector = load(values + feature);
        store_operands(format, query_word(work->words + index * QUERY_WORDS, feature * input_bits(format) / 32), 0,
                       is_integer(format) ? vector : vector * scale);
        total += vector - ROUNDER;
    }
    if (format == KV_INT8)
        query->offset = __builtin_convertvector(sum_lanes(total) * (float)-weight_offset(format), Ints)[0];
    for (int64_t feature = 0; feature < work->output_stride; feature += LANES) store(values + feature, splat(0));
}

INLINE void attend_tile(Format format, bool prefetches, const Attention *attention, Work *work, Chunk *chunk,
                        QueryTile *tile, int first, int rows) {
#if defined(WITH_AMX)
    if (on_amx(format)) {
        gather_values(format, chunk, tile->end_block);
        amx_score_tile(format, chunk, tile);
        softmax(format, attention->window, chunk, tile, work->queries + first, rows);
        amx_value_tile(rows, format, chunk, tile);
        return;
    }
#endif
    multiply_keys(format, rows, prefetches, chunk, tile);
    softmax(format, attention->window, chunk, tile, work->queries + first, rows);
    multiply_values(format, rows, prefetches, chunk, tile);
}

// Finds a chunk's blocks. Each prefetches the one that comes a chunk later, in this task or the next.
INLINE void open_chunk(Format format, const Attention *attention, const KvRange *kv, const KvRange *next,
                       Chunk *chunk) {
    const int64_t first = chunk->start / KV_BLOCK_SIZE, distance = smaller(CHUNK_BLOCKS, kv->end - kv->first);
    const int64_t scales = scales_offset(format, chunk->size), values = block_bytes(format, chunk->size);
    for (int index = 0; index < CHUNK_BLOCKS; index++) {
        const int64_t block = smaller(larger(first + index, kv->first), kv->end - 1);
        const int64_t beyond = block + distance - kv->end;
        const KvRange *owner = beyond < 0 ? kv : next;
        const int64_t later = beyond < 0 ? block + distance : smaller(next->first + beyond, next->end - 1);
        const uint8_t *keys = chunk->keys[index] =
            keys_of(format, attention, block_at(attention, kv->block_table, block), kv->kv_head);
        chunk->later[index] = keys_of(format, attention, block_at(attention, owner->block_table, later), owner->kv_head);
        if (!is_integer(format)) continue;
        memcpy(chunk->key_scales + index * KV_BLOCK_SIZE, keys + scales, KV_BLOCK_SIZE * sizeof(float));
        memcpy(chunk->value_scales + index * KV_BLOCK_SIZE, keys + values + scales, KV_BLOCK_SIZE * sizeof(float));
        prefetch_far(chunk->later[index] + scales), prefetch_far(chunk->later[index] + values + scales);
    }
    chunk->gathered_blocks = 0;
}

INLINE void write_output(const Query *query, const float *output, int64_t size) {
    const float gain = 1 / sum_lanes(query->total)[0];
    int64_t feature = 0;
    for (; feature + LANES <= size; feature += LANES)
        store(query->destination + feature, load(output + feature) * gain);
    for (; feature < size; feature++) query->destination[feature] = output[feature] * gain;
}

// Passes the queries that `work` holds over their context, and empties it.
INLINE void attend_queries(Format format, const Attention *attention, Work *work, KvRange kv, const KvRange *next) {
    kv.first = first_block_of(attention, work->queries[0].position);
    kv.end = work->queries[work->query_count - 1].position / KV_BLOCK_SIZE + 1;
    Chunk chunk = {.size = cached_size(format, attention->head_size), .gathered = work->gathered};
    QueryTile tile = {.scores = work->scores, .output_stride = work->output_stride};
    for (int64_t block = kv.first / CHUNK_BLOCKS * CHUNK_BLOCKS; block < kv.end; block += CHUNK_BLOCKS) {
        chunk.start = block * KV_BLOCK_SIZE;
        open_chunk(format, attention, &kv, next, &chunk);
        for (int index = 0, first = 0; index < work->tile_count; first += work->tile_rows[index++]) {
            const int64_t position = work->queries[first].position;
            tile.first_block = larger(first_block_of(attention, position) - block, 0);
            tile.end_block = smaller(position / KV_BLOCK_SIZE + 1 - block, CHUNK_BLOCKS);
            if (tile.first_block >= tile.end_block) continue;
            tile.queries = work->words + first * QUERY_WORDS;
            tile.outputs = work->outputs + first * work->output_stride;
            attend_tile(format, index == 0, attention, work, &chunk, &tile, first, work->tile_rows[index]);
        }
    }
    for (int index = 0; index < work->query_count; index++)
        write_output(&work->queries[index], work->outputs + index * work->output_stride, attention->head_size);
    work->query_count = work->tile_count = 0;
}

// Whether a run belongs to the task of the one before it. A task has `span` runs at the most.
INLINE bool joins_task(const Step *step, int64_t index, int64_t span) {
    const Run *run = &step->runs[index];
    return index && run->block_table == run[-1].block_table && run->position / KV_BLOCK_SIZE % span;
}

INLINE KvRange kv_range_of(const Attention *attention, const Step *step, int64_t task) {
    const Run *run = &step->runs[task % step->run_count];
    return (KvRange){run->block_table, first_block_of(attention, run->position), run->position / KV_BLOCK_SIZE + 1,
                     task / step->run_count};
}

// A run's queries are numbered token by token, and within a token head by head.
INLINE void attend_task(Format format, const Attention *attention, Work *work, const Run *run, const Run *end,
                        const KvRange *kv, const KvRange *next) {
    const int group = attention->heads / attention->kv_heads;
    for (int done = 0; run < end;) {
        while (run < end) {
            const int left = attention->selected && !run->num_selected ? 0 : run->length * group - done;
            const int rows = on_amx(format) || !left ? smaller(left, AMX_ROWS) : next_tile_rows(left);
            if (work->query_count + rows > MAX_QUERIES) break;
            if (!done && run + 1 < end) prefetch_heads(attention, run + 1, kv->kv_head * group, group);
            for (int row = 0, token = done / group, head = done % group; row < rows; row++) {
                add_query(format, attention, work, run->first_row + token, kv->kv_head * group + head,
                          run->position + token);
                if (++head == group) head = 0, token++;
            }
            if (rows) work->tile_rows[work->tile_count++] = rows;
            done += rows;
            if (rows == left) run++, done = 0;
        }
        if (work->query_count) attend_queries(format, attention, work, *kv, next);
    }
}

INLINE void attend_tasks(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t tasks = attention->kv_heads * step->run_count, group = attention->heads / attention->kv_heads;
    const int64_t fitting = MAX_QUERIES / (KV_BLOCK_SIZE * group);
    const int64_t span = larger(1, smaller(fitting, tasks / (TASKS_PER_THREAD * thread->count)));
    Work *work = work_of(thread, attention);
    for (int64_t task; next_task(thread, tasks, &task);) {
        const int64_t first = task % step->run_count;
        if (joins_task(step, first, span)) continue;
        int64_t end = first + 1;
        while (end < step->run_count && joins_task(step, end, span)) end++;
        const int64_t following = (task + end - first) % tasks;
        const KvRange kv = kv_range_of(attention, step, task), next = kv_range_of(attention, step, following);
        if (task == range_start(thread, tasks))  // No earlier task has prefetched this one.
            for (int64_t block = kv.first; block < smaller(kv.end, kv.first + CHUNK_BLOCKS); block++)
                prefetch_bytes(keys_of(format, attention, block_at(attention, kv.block_table, block), kv.kv_head),
                               2 * block_bytes(format, cached_size(format, attention->head_size)));
        prefetch_heads(attention, &step->runs[following % step->run_count], next.kv_head * group, group);
        attend_task(format, attention, work, step->runs + first, step->runs + end, &kv, &next);
    }
}

EXPORT void attend(Thread *thread, const Attention *attention) {
    WITH_CACHE_FORMAT(attention->format, attend_tasks, thread, attention);
}
