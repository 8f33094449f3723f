// Computes RoPE's cos/sin table, and writes a step's keys and values into the paged KV cache.
#include "cache.h"

#include <math.h>

typedef struct {
    const float *frequencies, *long_frequencies;
    int64_t long_above;  // With longrope, longer sequences have the long frequencies. Otherwise 0.
    double magnitude;
    Rows cos_sin;
} RopeTable;

EXPORT void compute_rope_table(Thread *thread, const RopeTable *arguments) {
    const int64_t half = arguments->cos_sin.width / 2;
    EACH_IN_RANGE (thread, thread->step->rows[0], row) {
        float *out = row_of(&arguments->cos_sin, row);
        const bool is_long = arguments->long_above && thread->step->sequence_lengths[row] > arguments->long_above;
        const float *frequencies = is_long ? arguments->long_frequencies : arguments->frequencies;
        for (int64_t pair = 0; pair < half; pair++)
            sincosf(thread->step->positions[row] * frequencies[pair], out + half + pair, out + pair);
        for (int64_t each = 0; each < 2 * half; each++) out[each] *= (float)arguments->magnitude;
    }
}

// The 16-bit format that multiplies fastest here.
EXPORT int64_t fastest_cache_format(int64_t head_size) {
    return USE_INT16 && head_size <= MAX_INT16_HEAD ? INT16 : BF16;
}

// Of one KV head's keys and values, in one block.
EXPORT int64_t kv_head_bytes(int64_t format, int64_t head_size) {
    return 2 * block_bytes(format, cached_size(format, head_size));
}

// Each lane's number as the cache stores it, in its low bits.
INLINE Words codes_of(Format format, Floats values) {
    if (!is_integer(format)) return format == FP32 ? (Words)values : widen(to_bf16(values));
    return ((Words)values + stored_offset(format)) & ((1u << weight_bits(format)) - 1);
}

// Which of a word's places holds its `index`-th number. It differs where a word is multiplied in parts (formats.h).
INLINE int place_in_word(Format format, int index) {
    const int per_part = weights_per_word(format) / parts_of(format);
    return index % per_part * parts_of(format) + index / per_part;
}

INLINE void write_key(Format format, float *key, int64_t size, uint8_t *keys, int slot) {
    for (int64_t feature = 0; format != FP32 && feature < size; feature += LANES) {
        const Words codes = codes_of(format, load(key + feature));
        if (format == KV_INT8) memcpy((uint8_t *)key + feature, (Bytes[]){low_bytes(codes)}, LANES);
        else memcpy((uint16_t *)key + feature, (Halves[]){low_halves(codes)}, 2 * LANES);
    }
    for (int64_t index = 0; index < size / weights_per_word(format); index++) {
        uint32_t word;
        memcpy(&word, key + index, 4);
        if (format == KV_INT8 && place_in_word(format, 1) == 2)
            word = (word & 0xFF0000FF) | (word & 0xFF00) << 8 | (word >> 8 & 0xFF00);
        memcpy(keys + (index * KV_BLOCK_SIZE + slot) * 4, &word, 4);
    }
}

INLINE void write_value(Format format, const float *value, int64_t size, uint8_t *values, int slot) {
    uint8_t *line = values + slot / weights_per_word(format) * size * 4;
    const int shift = place_in_word(format, slot % weights_per_word(format)) * weight_bits(format);
    const uint32_t others = ~(UINT32_MAX >> (32 - weight_bits(format)) << shift);
    for (int64_t feature = 0; feature < size; feature += LANES) {
        const Words kept = (Words)load(line + feature * 4) & others;
        store(line + feature * 4, (Floats)(kept | codes_of(format, load(value + feature)) << shift));
    }
}

INLINE void write_head(Format format, const Attention *attention, int64_t row, int64_t head, bool is_value,
                       float *scratch, uint8_t *block, int slot) {
    const int64_t size = cached_size(format, attention->head_size);
    read_head(format, attention, row, head, is_value, scratch);
    if (is_integer(format))
        ((float *)(block + scales_offset(format, size)))[slot] = round_to_integers(scratch, size, cached_limit(format));
    if (is_value) write_value(format, scratch, size, block, slot);
    else write_key(format, scratch, size, block, slot);
}

INLINE void prefetch_task(Format format, const Attention *attention, const Step *step, int64_t task) {
    const Run *run = &step->runs[task % step->run_count];
    const int64_t kv_head = task / step->run_count;
    prefetch_heads(attention, run, attention->heads + kv_head, 1);
    prefetch_heads(attention, run, attention->heads + attention->kv_heads + kv_head, 1);
    const int64_t block = block_at(attention, run->block_table, run->position / KV_BLOCK_SIZE);
    prefetch_bytes(keys_of(format, attention, block, kv_head),
                   2 * block_bytes(format, cached_size(format, attention->head_size)));
}

INLINE void write_runs(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t bytes = block_bytes(format, cached_size(format, attention->head_size));
    float *scratch = scratch_of(thread, &attention->scratch);
    // Two runs may write to one block, so threads divide heads and block numbers, not runs.
    const int64_t first = range_start(thread, attention->kv_heads * 256),
                  end = range_end(thread, attention->kv_heads * 256);
    for (int64_t task = first / 256 * step->run_count; task < divide_up(end, 256) * step->run_count; task++) {
        const Run run = step->runs[task % step->run_count];
        const int64_t kv_head = task / step->run_count, key_head = attention->heads + kv_head;
        const int64_t block = block_at(attention, run.block_table, run.position / KV_BLOCK_SIZE);
        const int64_t bucket = kv_head * 256 + block * 157 % 256;
        if (bucket < first || bucket >= end) continue;
        uint8_t *keys = keys_of(format, attention, block, kv_head);
        prefetch_task(format, attention, step, (task + 1) % (attention->kv_heads * step->run_count));
        // Slots not yet written get a weight of 0, which would not cancel a NaN left by the block's last user.
        if (run.position % KV_BLOCK_SIZE == 0 && run.length < KV_BLOCK_SIZE) memset(keys + bytes, 0, bytes);
        for (int token = 0; token < run.length; token++) {
            const int row = run.first_row + token, slot = run.position % KV_BLOCK_SIZE + token;
            write_head(format, attention, row, key_head, false, scratch, keys, slot);
            write_head(format, attention, row, key_head + attention->kv_heads, true, scratch, keys + bytes, slot);
        }
    }
}

EXPORT void write_cache(Thread *thread, const Attention *attention) {
    WITH_CACHE_FORMAT(attention->format, write_runs, thread, attention);
}
