// Writes a step's keys and values into the cache.
#include <math.h>

#include "attention.h"

typedef struct {
    const float *frequencies;
    Rows turns;
} Turns;

EXPORT void compute_turns(Thread *thread, const Turns *arguments) {
    const int64_t half = arguments->turns.width / 2;
    EACH_OF_SHARE (thread, thread->step->rows[0], row) {
        float *out = row_of(&arguments->turns, row);
        for (int64_t pair = 0; pair < half; pair++)
            sincosf(thread->step->positions[row] * arguments->frequencies[pair], out + half + pair, out + pair);
    }
}

INLINE void write_key(Format format, float *key, int64_t size, uint8_t *keys, int slot) {
    if (format == BF16)
        for (int64_t feature = 0; feature < size; feature += LANES)
            store_bf16((uint16_t *)key + feature, load(key + feature));
    for (int64_t word = 0; word < size / weights_per_word(format); word++)
        memcpy(keys + (word * PAGE + slot) * 4, key + word, 4);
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
    prefetch_bytes(keys_of(format, attention, run->pages[run->position / PAGE], kv_head),
                   2 * page_bytes(format, attention));
}

INLINE void write_runs(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t size = padded_head(attention), bytes = page_bytes(format, attention);
    float *head = scratch_of(thread, &attention->scratch);
    // Two runs may write to one page, so threads divide heads and page numbers, not runs.
    const int64_t first = share_start(thread, attention->kv_heads * 256),
                  end = share_end(thread, attention->kv_heads * 256);
    for (int64_t task = first / 256 * step->run_count; task < divide_up(end, 256) * step->run_count; task++) {
        const Run run = step->runs[task % step->run_count];
        const int64_t kv_head = task / step->run_count, key_head = attention->heads + kv_head;
        const int64_t page = run.pages[run.position / PAGE], place = kv_head * 256 + page * 157 % 256;
        if (place < first || place >= end) continue;
        uint8_t *keys = keys_of(format, attention, page, kv_head);
        prefetch_task(format, attention, step, (task + 1) % (attention->kv_heads * step->run_count));
        // Slots not yet written get a weight of 0, which would not cancel a NaN left by the page's last user.
        if (run.position % PAGE == 0 && run.length < PAGE) memset(keys + bytes, 0, bytes);
        for (int token = 0; token < run.length; token++) {
            const int slot = run.position % PAGE + token;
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
