// Computes RoPE's cos/sin table, and writes a step's keys and values into the paged KV cache.
#include <math.h>

#include "attention.h"

typedef struct {
    const float *frequencies;
    Rows cos_sin;
} RopeTable;

EXPORT void compute_rope_table(Thread *thread, const RopeTable *arguments) {
    const int64_t half = arguments->cos_sin.width / 2;
    EACH_IN_RANGE (thread, thread->step->rows[0], row) {
        float *out = row_of(&arguments->cos_sin, row);
        for (int64_t pair = 0; pair < half; pair++)
            sincosf(thread->step->positions[row] * arguments->frequencies[pair], out + half + pair, out + pair);
    }
}

INLINE void write_key(Format format, float *key, int64_t size, uint8_t *keys, int slot) {
    if (format == BF16)
        for (int64_t feature = 0; feature < size; feature += LANES)
            store_bf16((uint16_t *)key + feature, load(key + feature));
    for (int64_t word = 0; word < size / weights_per_word(format); word++)
        memcpy(keys + (word * KV_BLOCK_SIZE + slot) * 4, key + word, 4);
}

INLINE void write_value(Format format, const float *value, int64_t size, uint8_t *values, int slot) {
    uint8_t *line = values + slot / weights_per_word(format) * size * 4;
    for (int64_t feature = 0; feature < size; feature += LANES) {
        Words words = (Words)load(value + feature);
        if (format == BF16) {
            words = widen(to_bf16((Floats)words));
            if (slot % 2) words = words << 16 | ((Words)load(line + feature * 4) & 0xFFFF);
        }
        store(line + feature * 4, (Floats)words);
    }
}

INLINE void prefetch_task(Format format, const Attention *attention, const Step *step, int64_t task) {
    const Run *run = &step->runs[task % step->run_count];
    const int64_t kv_head = task / step->run_count;
    prefetch_heads(attention, run, attention->heads + kv_head, 1);
    prefetch_heads(attention, run, attention->heads + attention->kv_heads + kv_head, 1);
    prefetch_bytes(keys_of(format, attention, run->block_table[run->position / KV_BLOCK_SIZE], kv_head),
                   2 * block_bytes(format, attention));
}

INLINE void write_runs(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t size = padded_head(attention), bytes = block_bytes(format, attention);
    float *head = scratch_of(thread, &attention->scratch);
    // Two runs may write to one block, so threads divide heads and block numbers, not runs.
    const int64_t first = range_start(thread, attention->kv_heads * 256),
                  end = range_end(thread, attention->kv_heads * 256);
    for (int64_t task = first / 256 * step->run_count; task < divide_up(end, 256) * step->run_count; task++) {
        const Run run = step->runs[task % step->run_count];
        const int64_t kv_head = task / step->run_count, key_head = attention->heads + kv_head;
        const int64_t block = run.block_table[run.position / KV_BLOCK_SIZE], bucket = kv_head * 256 + block * 157 % 256;
        if (bucket < first || bucket >= end) continue;
        uint8_t *keys = keys_of(format, attention, block, kv_head);
        prefetch_task(format, attention, step, (task + 1) % (attention->kv_heads * step->run_count));
        // Slots not yet written get a weight of 0, which would not cancel a NaN left by the block's last user.
        if (run.position % KV_BLOCK_SIZE == 0 && run.length < KV_BLOCK_SIZE) memset(keys + bytes, 0, bytes);
        for (int token = 0; token < run.length; token++) {
            const int slot = run.position % KV_BLOCK_SIZE + token;
            copy_head(attention, run.first_row + token, key_head, true, head);
            write_key(format, head, size, keys, slot);
            copy_head(attention, run.first_row + token, key_head + attention->kv_heads, false, head);
            write_value(format, head, size, keys + bytes, slot);
        }
    }
}

EXPORT void write_cache(Thread *thread, const Attention *attention) {
    if (attention->format == FP32) write_runs(FP32, thread, attention);
    else write_runs(BF16, thread, attention);
}
