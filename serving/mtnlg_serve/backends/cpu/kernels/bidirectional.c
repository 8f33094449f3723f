// An encoder's attention, in which a token sees its whole sequence. A task is one run of tokens under one head.
//
// Each query has a lane of its own, so the softmax needs no mask and no sum across lanes, and short sequences waste
// little. The format is FP32, or INT16 where the CPU multiplies that twice as fast.
#include <math.h>

#include "attention.h"
#include "functions.h"
#include "tile.h"

#define QUERY_VECTORS (LANES == 16 ? 4 : 2)
#define QUERIES (QUERY_VECTORS * LANES)
#define INT16_LIMIT 32767.0f

typedef struct {
    int64_t size, tokens;  // A head's features, padded; and the length of the sequence.
    float *keys, *values;  // [token][feature]
    float *queries;        // [feature][query]
    float *scores;         // [token][query]
    float *outputs;        // [query][feature]
    float *value_steps;    // What 1 stands for in each feature of the values, and in all the keys.
    float key_step;
} Head;

// A tile always has all its rows, so each array has some to spare. Gives the number of floats.
static int64_t lay_out(Head *head, float *memory, int64_t head_size, int64_t tokens) {
    const int64_t size = head->size = round_up(head_size, 2 * LANES), rows = (head->tokens = tokens) + TILE_ROWS;
    float **const arrays[] = {&head->keys,   &head->values,  &head->queries,
                              &head->scores, &head->outputs, &head->value_steps};
    const int64_t floats[] = {rows * size, rows * size, size * QUERIES, rows * QUERIES, (QUERIES + TILE_ROWS) * size,
                              size};
    int64_t used = 0;
    for (int array = 0; array < 6; used += floats[array++]) *arrays[array] = memory ? memory + used : NULL;
    return used;
}

EXPORT int64_t bidirectional_scratch_bytes(int64_t head_size, int64_t context) {
    return lay_out(&(Head){0}, NULL, head_size, context) * sizeof(float);
}

// out[row][column] = the sum over words of inputs[row][word] x weights[word][column]. Strides count words.
typedef struct {
    float *out;
    const float *weights, *inputs;
    int64_t rows, words, stride, input_row_stride, input_word_stride;  // `stride` is that of `out` and `weights`.
} Product;

INLINE void multiply_columns(Format format, int vectors, const Product *product, int64_t column) {
    const Product own = *product;
    for (int64_t first = 0; first < own.rows; first += TILE_ROWS) {
        const uint32_t *inputs = (const uint32_t *)own.inputs + first * own.input_row_stride;
        const float *weights = own.weights + column;
        Tile tile;
        EACH_OF(TILE_ROWS, vectors, row, vector) tile.sums[row][vector] = splat(0);
        NOT_UNROLLED for (int64_t word = 0; word < own.words; word++) {
            const uint8_t *columns[MAX_VECTORS];
            UNROLLED for (int vector = 0; vector < vectors; vector++)
                columns[vector] = (const uint8_t *)(weights + vector * LANES);
            multiply_vectors(TILE_ROWS, vectors, format, &tile, columns, 0, inputs, own.input_row_stride);
            weights += own.stride, inputs += own.input_word_stride;
        }
        EACH_OF(TILE_ROWS, vectors, row, vector)
            store(own.out + (first + row) * own.stride + column + vector * LANES, settled(tile.sums[row][vector]));
    }
}

INLINE void multiply(Format format, const Product *product, int64_t columns) {
    for (int64_t column = 0; column < columns; column += QUERIES) {
        const int64_t vectors = divide_up(columns - column, LANES);
        if (vectors >= QUERY_VECTORS) multiply_columns(format, QUERY_VECTORS, product, column);
        else if (vectors == 3) multiply_columns(format, 3, product, column);
        else multiply_columns(format, 2, product, column);
    }
}

// Features from `start` on, with zeros beyond the head's last.
INLINE Floats features_at(const Attention *attention, const float *head, int32_t start) {
    const int32_t left = attention->head_size - start;
    if (left >= LANES) return load(head + start);
    return left > 0 ? choose(lane_numbers() < left, load(head + start), splat(0)) : splat(0);
}

// Two whole numbers in each word.
INLINE Floats paired(Floats first, Floats second, Floats gain) {
    const Words low = (Words)multiply_add(first, gain, splat(ROUNDER));
    return (Floats)((low & 0xFFFF) | (Words)multiply_add(second, gain, splat(ROUNDER)) << 16);
}

// The largest query or key whose products, summed over a head, fit in 32 bits.
INLINE float score_limit(const Head *head) { return floorf(sqrtf((float)INT32_MAX / head->size)) - 1; }

// A word gets the same feature of two tokens' values, or two features, a vector apart, of one token's key.
INLINE void narrow_keys_and_values(Head *head) {
    const int64_t size = head->size, tokens = head->tokens;
    float *const keys = head->keys, *const values = head->values;
    Floats key_peak = splat(1e-30f);
    for (int64_t feature = 0; feature < size; feature += LANES) {
        Floats peak = splat(1e-30f);
        store(values + tokens * size + feature, splat(0));
        for (int64_t at = feature; at < tokens * size; at += size)
            peak = wider(peak, load(values + at)), key_peak = wider(key_peak, load(keys + at));
        store(head->value_steps + feature, peak / INT16_LIMIT);
        const Floats gain = INT16_LIMIT / peak;
        for (int64_t at = 0; at < tokens * size; at += 2 * size)
            store(values + at / 2 + feature, paired(load(values + at + feature), load(values + at + size + feature), gain));
    }
    const Floats gain = score_limit(head) / max_lanes(key_peak);
    head->key_step = 1 / gain[0];
    for (int64_t at = 0; at < tokens * size; at += 2 * LANES)
        store(keys + at / 2, paired(load(keys + at), load(keys + at + LANES), gain));
}

// Puts the queries of `rows` in the lanes from `lane` on. Gives what 1 stands for in each.
INLINE Floats place_queries(Format format, const Attention *attention, const Head *head, int64_t number,
                            const int32_t *rows, int count, int lane) {
    float *const queries = head->queries + lane;
    const float *sources[LANES];
    for (int query = 0; query < LANES; query++)
        sources[query] = row_of(&attention->qkv, rows[smaller(lane + query, count - 1)]) + number * attention->head_size;
    Floats peak = splat(1e-30f);
    for (int64_t start = 0; start < head->size; start += LANES) {
        Floats square[LANES];
        UNROLLED for (int query = 0; query < LANES; query++) square[query] = features_at(attention, sources[query], start);
        transpose(square);
        UNROLLED for (int feature = 0; feature < LANES; feature++) {
            store(queries + (start + feature) * QUERIES, square[feature]);
            if (format == INT16) peak = wider(peak, square[feature]);
        }
    }
    if (format == FP32) return splat(1);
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

// Turns one vector of queries' scores into weights that sum to 1, or to INT16_LIMIT.
INLINE void soften(Format format, float *scores, int64_t tokens, Floats scale) {
    float *const end = scores + tokens * QUERIES;
    Floats tops[2] = {sum_at(format, scores), sum_at(format, end - QUERIES)}, total = {0};
    for (const float *pair = scores; pair + QUERIES < end; pair += 2 * QUERIES)
        UNROLLED for (int half = 0; half < 2; half++)
            tops[half] = maximum(tops[half], sum_at(format, pair + half * QUERIES));
    const Floats top = maximum(tops[0], tops[1]);
    for (float *score = scores; score < end; score += QUERIES) {
        const Floats exponents = (sum_at(format, score) - top) * scale;
        // The floor keeps denormal numbers, which are slow, out of the products.
        const Floats floored = maximum(splat(-64), exponents);
        const Floats weights = format == FP32 ? power_of_two(floored) : rough_power_of_two(floored);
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

INLINE void attend_rows(Format format, const Attention *attention, const Head *head, int64_t number,
                        const int32_t *rows, int count) {
    const int64_t size = head->size, per_word = format == INT16 ? 2 : 1, words = size / per_word;
    Floats steps[QUERY_VECTORS];
    for (int lane = 0; lane < count; lane += LANES)
        steps[lane / LANES] = place_queries(format, attention, head, number, rows, count, lane);
    multiply(format, &(Product){head->scores, head->queries, head->keys, head->tokens, words, QUERIES, words, 1}, count);
    const float scale = attention->scale * LOG2_E * head->key_step;
    for (int lane = 0; lane < count; lane += LANES)
        soften(format, head->scores + lane, head->tokens, steps[lane / LANES] * scale);
    const int64_t token_words = divide_up(head->tokens, per_word);
    multiply(format, &(Product){head->outputs, head->values, head->scores, count, token_words, size, 1, QUERIES}, size);
    for (int query = 0; query < count; query++) {
        float *out = row_of(&attention->output, rows[query]) + number * attention->head_size;
        for (int64_t feature = 0; feature < attention->head_size; feature += LANES) {
            Floats mixed = sum_at(format, head->outputs + query * size + feature);
            if (format == INT16) mixed *= load(head->value_steps + feature) * (1 / INT16_LIMIT);
            if (feature + LANES <= attention->head_size) store(out + feature, mixed);
            else memcpy(out + feature, &mixed, (attention->head_size - feature) * sizeof(float));
        }
    }
}

INLINE void attend_sequences(Format format, Thread *thread, const Attention *shared) {
    const Attention copy = *shared, *attention = &copy;
    const Step *step = thread->step;
    const int64_t heads = attention->heads;
    for (int64_t task; next_task(thread, step->run_count * heads, &task);) {
        const Run *run = &step->runs[task / heads];
        const int64_t number = task % heads, queries = attention->selected ? run->wanted : run->length;
        if (!queries) continue;
        Head head = {.key_step = 1};
        lay_out(&head, scratch_of(thread, &attention->scratch), attention->head_size, run->sequence_length);
        for (int64_t token = 0; token < head.tokens; token++) {
            const float *row = row_of(&attention->qkv, run->first_row - run->position + token);
            const float *key = row + (heads + number) * attention->head_size;
            for (int64_t feature = 0; feature < head.size; feature += LANES) {
                store(head.keys + token * head.size + feature, features_at(attention, key, feature));
                store(head.values + token * head.size + feature,
                      features_at(attention, key + heads * attention->head_size, feature));
            }
        }
        if (format == INT16) narrow_keys_and_values(&head);
        for (int first = 0; first < queries; first += QUERIES) {
            const int count = smaller(QUERIES, queries - first);
            int32_t rows[QUERIES];
            for (int query = 0; query < count; query++)
                rows[query] = attention->selected ? step->wanted[run->first_wanted + first + query]
                                                  : run->first_row + first + query;
            attend_rows(format, attention, &head, number, rows, count);
        }
    }
}

EXPORT void attend_bidirectionally(Thread *thread, const Attention *attention) {
    if (LANES == 16 && is_integer(attention->format)) attend_sequences(INT16, thread, attention);
    else attend_sequences(FP32, thread, attention);
}
