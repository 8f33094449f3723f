// An encoder's attention, in which a token sees its whole sequence. A task is one run of tokens under one head.
//
// Each query has a lane of its own, so the softmax needs no mask and no sum across lanes, and short sequences waste
// little. The format is FP32; INT16 where the CPU multiplies that twice as fast; or BF16 on AMX.
#include <math.h>

#include "amx_matmul.h"
#include "functions.h"
#include "next_head.h"
#include "tile.h"

#define QUERY_VECTORS (LANES == 16 ? 4 : 2)
#define QUERIES (QUERY_VECTORS * LANES)
#define INT16_LIMIT 32767.0f
#define SPARE_ROWS (LANES == 16 ? 32 : TILE_ROWS)  // A tile, or a block of AMX's, always has all its rows.

typedef struct {
    int64_t size, tokens;  // A head's features, padded; and the length of the sequence.
    float *keys, *values;  // [token][feature]
    float *queries;        // [feature][query]
    float *scores;         // [token][query]
    float *outputs;        // [query][feature]
    float *value_scales;    // The quantization scales: of each feature of the values, and of all keys.
    float key_scale;
    float *value_words;  // For AMX: [feature][token word]
    int64_t first_row;   // Of the sequence, in the step.
} Head;

// Gives the number of floats.
static int64_t carve_scratch(Head *head, float *memory, int64_t head_size, int64_t tokens) {
    const int64_t size = head->size = round_up(head_size, 2 * LANES), rows = (head->tokens = tokens) + SPARE_ROWS;
    float **const arrays[] = {&head->keys,    &head->values,       &head->queries,    &head->scores,
                              &head->outputs, &head->value_scales, &head->value_words};
    const int64_t floats[] = {rows * size, rows * size, size * QUERIES, rows * QUERIES, (QUERIES + TILE_ROWS) * size,
                              size,        (rows / 2 + LANES) * size};
    int64_t used = 0;
    for (int array = 0; array < 7; used += floats[array++]) *arrays[array] = memory ? memory + used : NULL;
    return used;
}

EXPORT int64_t bidirectional_scratch_bytes(int64_t head_size, int64_t context) {
    return carve_scratch(&(Head){0}, NULL, head_size, context) * sizeof(float);
}

// out[row][column] = the sum over words of inputs[row][word] x weights[word][column]. Strides count words.
typedef struct {
    float *out;
    const float *weights, *inputs;
    int64_t rows, words, stride, input_row_stride, input_word_stride;  // `stride` is that of `out` and `weights`.
} Matmul;

INLINE void multiply_columns(Format format, int vectors, const Matmul *matmul, int64_t column, Prefetcher *fetch) {
    const Matmul own = *matmul;
    Prefetcher ahead = *fetch;
    for (int64_t first = 0; first < own.rows; first += TILE_ROWS) {
        const uint32_t *inputs = (const uint32_t *)own.inputs + first * own.input_row_stride;
        const float *weights = own.weights + column;
        Tile tile;
        EACH_OF(TILE_ROWS, vectors, row, vector) tile.sums[row][vector] = zero_sum();
        int64_t word = 0;
        NOT_UNROLLED do {
            const uint8_t *columns[MAX_VECTORS];
            UNROLLED for (int vector = 0; vector < vectors; vector++)
                columns[vector] = (const uint8_t *)(weights + vector * LANES);
            multiply_vectors(TILE_ROWS, vectors, format, &tile, columns, 0, inputs, own.input_row_stride);
            fetch_some(&ahead);
            weights += own.stride, inputs += own.input_word_stride;
        } while (++word < own.words);
        EACH_OF(TILE_ROWS, vectors, row, vector)
            store(own.out + (first + row) * own.stride + column + vector * LANES, take_sum(tile.sums[row][vector]));
    }
    *fetch = ahead;
}

INLINE void multiply(Format format, const Matmul *matmul, int64_t columns, Prefetcher *fetch) {
    for (int64_t column = 0; column < columns; column += QUERIES) {
        const int64_t vectors = divide_up(columns - column, LANES);
        if (vectors >= QUERY_VECTORS) multiply_columns(format, QUERY_VECTORS, matmul, column, fetch);
        else if (vectors == 3) multiply_columns(format, 3, matmul, column, fetch);
        else multiply_columns(format, 2, matmul, column, fetch);
    }
}

// Features from `start` on, with zeros beyond the head's last.
INLINE Floats features_at(const Attention *attention, const float *head, int32_t start) {
    const int32_t left = attention->head_size - start;
    if (__builtin_expect(left >= LANES, true)) return load(head + start);
    return left > 0 ? choose(lane_numbers() < left, load(head + start), splat(0)) : splat(0);
}

// Two int16 values in each word.
INLINE Floats paired(Floats first, Floats second, Floats gain) {
    const Words low = (Words)multiply_add(first, gain, splat(ROUNDER));
    return (Floats)((low & 0xFFFF) | (Words)multiply_add(second, gain, splat(ROUNDER)) << 16);
}

// The largest query or key whose products, summed over a head, fit in 32 bits.
INLINE float score_limit(const Head *head) { return floorf(sqrtf((float)INT32_MAX / head->size)) - 1; }

// A word gets the same feature of two tokens' values, or two features, a vector apart, of one token's key.
INLINE void quantize_keys_and_values(Head *head) {
    const int64_t size = head->size, tokens = head->tokens;
    float *const keys = head->keys, *const values = head->values;
    Floats key_peak = splat(1e-30f);
    for (int64_t feature = 0; feature < size; feature += LANES) {
        Floats peak = splat(1e-30f);
        store(values + tokens * size + feature, splat(0));
        for (int64_t at = feature; at < tokens * size; at += size)
            peak = max_magnitude(peak, load(values + at)), key_peak = max_magnitude(key_peak, load(keys + at));
        store(head->value_scales + feature, peak / INT16_LIMIT);
        const Floats gain = INT16_LIMIT / peak;
        for (int64_t at = 0; at < tokens * size; at += 2 * size)
            store(values + at / 2 + feature,
                  paired(load(values + at + feature), load(values + at + size + feature), gain));
    }
    const Floats gain = score_limit(head) / max_lanes(key_peak);
    head->key_scale = 1 / gain[0];
    for (int64_t at = 0; at < tokens * size; at += 2 * LANES)
        store(keys + at / 2, paired(load(keys + at), load(keys + at + LANES), gain));
}

// Puts the queries of `rows` in the lanes from `lane` on. Gives each one's quantization scale.
INLINE Floats place_queries(Format format, const Attention *attention, const Head *head, int64_t head_index,
                            const int32_t *rows, int count, int lane) {
    float *const queries = head->queries + lane;
    const float *sources[LANES];
    const int64_t column = head_index * attention->head_size;
    for (int query = 0; query < LANES; query++)
        sources[query] = row_of(&attention->qkv, rows[smaller(lane + query, count - 1)]) + column;
    Floats peak = splat(1e-30f);
    for (int64_t start = 0; start < head->size; start += LANES) {
        Floats square[LANES];
        UNROLLED for (int query = 0; query < LANES; query++)
            square[query] = features_at(attention, sources[query], start);
        transpose(square);
        UNROLLED for (int feature = 0; feature < LANES; feature++) {
            store(queries + (start + feature) * QUERIES, square[feature]);
            if (format == INT16) peak = max_magnitude(peak, square[feature]);
        }
    }
    if (format != INT16) return splat(1);
    const Floats gain = score_limit(head) / peak;
    for (int64_t start = 0; start < head->size; start += 2 * LANES)
        for (int feature = 0; feature < LANES; feature++) {
            const float *first = queries + (start + feature) * QUERIES;
            store(queries + (start / 2 + feature) * QUERIES, paired(load(first), load(first + LANES * QUERIES), gain));
        }
    return 1 / gain;
}

INLINE Floats sum_at(Format format, const float *sum) {
    return format == INT16 ? to_floats((Ints)load(sum)) : load(sum);
}

INLINE Floats top_score(Format format, const float *scores, const float *end) {
    Floats tops[2] = {sum_at(format, scores), sum_at(format, end - QUERIES)};
    for (const float *pair = scores; pair + QUERIES < end; pair += 2 * QUERIES)
        UNROLLED for (int half = 0; half < 2; half++)
            tops[half] = maximum(tops[half], sum_at(format, pair + half * QUERIES));
    return maximum(tops[0], tops[1]);
}

// Makes one vector of queries' sums into fp32 scores in base 2, with the relative bias. `count` of `rows` are left.
INLINE void add_bias(Format format, const Attention *attention, const Head *head, int64_t head_index,
                     const int32_t *rows, int count, float *scores, Floats scale) {
    const float *bias = row_of(&attention->bias, head_index) + attention->bias.width / 2;
    const bool adjacent = count >= LANES && rows[LANES - 1] - rows[0] == LANES - 1;
    for (int64_t token = 0; token < head->tokens; token++, scores += QUERIES) {
        const int64_t key_row = head->first_row + token;
        Floats biases = {0};
        if (adjacent) biases = load(bias + (rows[0] - key_row));
        else
            for (int lane = 0; lane < smaller(count, LANES); lane++) biases[lane] = bias[rows[lane] - key_row];
        store(scores, multiply_add(sum_at(format, scores), scale, biases * (float)LOG2_E));
    }
}

// Converts one vector of queries' scores, of type `given`, into weights that sum to 1, or to INT16_LIMIT.
INLINE void softmax(Format format, Format given, float *scores, int64_t tokens, Floats scale) {
    float *const end = scores + tokens * QUERIES;
    const Floats top = top_score(given, scores, end);
    Floats total = {0};
    for (float *score = scores; score < end; score += QUERIES) {
        const Floats exponents = (sum_at(given, score) - top) * scale;
        // The floor keeps denormal numbers, which are slow, out of the matmul.
        const Floats weights =
            format == FP32 ? power_of_two(maximum(splat(-64), exponents)) : rough_power_of_two(exponents);
        store(score, weights), total += weights;
    }
    const Floats gain = (format == INT16 ? INT16_LIMIT : 1) / total;
    if (format == FP32) {
        for (float *score = scores; score < end; score += QUERIES) store(score, load(score) * gain);
        return;
    }
    store(end, splat(0));
    for (float *pair = scores, *out = scores; pair < end; pair += 2 * QUERIES, out += QUERIES)
        store(out, paired(load(pair), load(pair + QUERIES), gain));
}

INLINE void store_first(float *out, Floats values, int64_t count) {
    if (__builtin_expect(count >= LANES, true)) return store(out, values);
    float lanes[LANES];
    store(lanes, values);
    memcpy(out, lanes, count * sizeof(float));
}

INLINE void attend_rows(Format format, const Attention *attention, const Head *head, int64_t head_index,
                        const int32_t *rows, int count, Prefetcher *fetch) {
    const int64_t size = head->size, per_word = format == INT16 ? 2 : 1, words = size / per_word;
    Floats query_scales[QUERY_VECTORS];
    for (int lane = 0; lane < count; lane += LANES)
        query_scales[lane / LANES] = place_queries(format, attention, head, head_index, rows, count, lane);
    const Matmul qk = {head->scores, head->queries, head->keys, head->tokens, words, QUERIES, words, 1};
    multiply(format, &qk, count, fetch);
    const float scale = attention->scale * LOG2_E * head->key_scale;
    for (int lane = 0; lane < count; lane += LANES) {
        const Floats scales = query_scales[lane / LANES] * scale;
        if (attention->bias.values) {
            add_bias(format, attention, head, head_index, rows + lane, count - lane, head->scores + lane, scales);
            softmax(format, FP32, head->scores + lane, head->tokens, splat(1));
        } else softmax(format, format, head->scores + lane, head->tokens, scales);
    }
    const int64_t token_words = divide_up(head->tokens, per_word);
    const Matmul pv = {head->outputs, head->values, head->scores, count, token_words, size, 1, QUERIES};
    multiply(format, &pv, size, fetch);
    for (int query = 0; query < count; query++) {
        float *out = row_of(&attention->output, rows[query]) + head_index * attention->head_size;
        for (int64_t feature = 0; feature < attention->head_size; feature += LANES) {
            Floats mixed = sum_at(format, head->outputs + query * size + feature);
            if (format == INT16) mixed *= load(head->value_scales + feature) * (1 / INT16_LIMIT);
            store_first(out + feature, mixed, attention->head_size - feature);
        }
    }
}

#if defined(WITH_AMX)
#include "bidirectional_amx.h"
#endif

INLINE void attend_sequences(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t heads = attention->heads;
    for (int64_t task; next_task(thread, step->run_count * heads, &task);) {
        const Run *run = &step->runs[task / heads];
        const int64_t head_index = task % heads, queries = attention->selected ? run->num_selected : run->length;
        if (!queries) continue;
        const float *list[MAX_PREFETCHES];
        const int64_t next = smaller(task + 1, step->run_count * heads - 1);
        if (task == range_start(thread, step->run_count * heads))  // No earlier task has prefetched this one.
            for (Prefetcher own = plan_fetch(attention, run, head_index, list); own.next < own.last;) fetch_some(&own);
        Prefetcher fetch = plan_fetch(attention, &step->runs[next / heads], next % heads, list);
        Head head = {.key_scale = 1, .first_row = run->first_row - run->position};
        carve_scratch(&head, scratch_of(thread, &attention->scratch), attention->head_size, run->sequence_length);
        for (int64_t token = 0; token < head.tokens; token++) {
            const float *row = row_of(&attention->qkv, head.first_row + token);
            const float *key = row + (heads + head_index) * attention->head_size;
            for (int64_t feature = 0; feature < head.size; feature += LANES) {
                store(head.keys + token * head.size + feature, features_at(attention, key, feature));
                store(head.values + token * head.size + feature,
                      features_at(attention, key + heads * attention->head_size, feature));
            }
        }
        if (format == INT16) quantize_keys_and_values(&head);
#if defined(WITH_AMX)
        if (format == BF16) pack_keys_and_values(&head);
#endif
        for (int first = 0; first < queries; first += QUERIES) {
            const int count = smaller(QUERIES, queries - first);
            int32_t rows[QUERIES];
            for (int query = 0; query < count; query++)
                rows[query] = attention->selected ? step->selected_rows[run->first_selected + first + query]
                                                  : run->first_row + first + query;
#if defined(WITH_AMX)
            if (format == BF16) attend_rows_with_amx(attention, &head, head_index, rows, count, &fetch);
#endif
            if (format != BF16) attend_rows(format, attention, &head, head_index, rows, count, &fetch);
        }
    }
}

EXPORT void attend_bidirectionally(Thread *thread, const Attention *attention) {
#if defined(WITH_AMX)
    if (attention->format != FP32) attend_sequences(BF16, thread, attention);
#else
    if (LANES > 4 && is_integer(attention->format)) attend_sequences(INT16, thread, attention);
#endif
    else attend_sequences(FP32, thread, attention);
}
