// The part of bidirectional.c that runs on AMX, in bf16. Queries stay in lanes through both matmuls:
// scores [token][query] = keys x queries, and outputs [feature][query] = values x the softmax's weights.
#pragma once

// An odd number of cache lines, so that a tile's rows share no cache set.
INLINE Grid value_words(const Head *head) {
    return (Grid){head->value_words, (divide_up(head->tokens, AMX_BLOCK) | 1) * LANES};
}

INLINE void pack_keys_and_values(const Head *head) {
    const Grid keys = {head->keys, head->size}, values = {head->values, head->size};
    const int64_t spare = round_up(head->tokens, AMX_BLOCK) - head->tokens;
    memset(grid_at(values, head->tokens, 0).values, 0, spare * head->size * sizeof(float));
    amx_pack(DEPTH_ACROSS, false, keys, head->tokens, head->size, keys);
    amx_pack(DEPTH_DOWN, true, values, head->tokens, head->size, value_words(head));
}

// Replaces one vector of queries' scores by words of weights, with zeros up to a whole block. Gives their sums.
INLINE Floats exponentiate(float *scores, int64_t tokens, float scale, Prefetcher *fetch) {
    const Floats top = top_score(FP32, scores, scores + tokens * QUERIES);
    Floats total = {0};
    for (int64_t token = 0; token < round_up(tokens, AMX_BLOCK); token += 2) {
        Floats pair[2] = {0};
        UNROLLED for (int half = 0; half < 2; half++) {
            if (token + half < tokens)
                pair[half] = rough_power_of_two((load(scores + (token + half) * QUERIES) - top) * scale);
            fetch_some(fetch), fetch_some(fetch);
        }
        store(scores + token / 2 * QUERIES, bf16_interleaved(pair[0], pair[1]));
        total += pair[0] + pair[1];
    }
    return total;
}

INLINE void multiply_blocks(Grid inputs, Grid weights, int64_t rows, int64_t depth, int64_t columns, Grid sums) {
    for (int64_t row = 0; row < rows; row += AMX_BLOCK)
        for (int64_t column = 0; column < columns; column += AMX_BLOCK)
            amx_multiply_block(grid_at(inputs, row, 0), grid_at(weights, 0, column), divide_up(depth, 2), false,
                               grid_at(sums, row, column));
}

INLINE void attend_rows_with_amx(const Attention *attention, const Head *head, int64_t head_index, const int32_t *rows,
                                 int count, Prefetcher *fetch) {
    const Grid queries = {head->queries, QUERIES}, scores = {head->scores, QUERIES}, outputs = {head->outputs, QUERIES};
    Floats gains[QUERY_VECTORS];
    for (int lane = 0; lane < count; lane += LANES) place_queries(BF16, attention, head, head_index, rows, count, lane);
    amx_pack(DEPTH_DOWN, false, queries, head->size, count, queries);
    multiply_blocks((Grid){head->keys, head->size}, queries, head->tokens, head->size, count, scores);
    const float scale = attention->scale * LOG2_E;
    for (int lane = 0; lane < count; lane += LANES) {
        if (attention->bias.values)
            add_bias(FP32, attention, head, head_index, rows + lane, count - lane, head->scores + lane, splat(scale));
        gains[lane / LANES] =
            1 / exponentiate(head->scores + lane, head->tokens, attention->bias.values ? 1 : scale, fetch);
    }
    multiply_blocks(value_words(head), scores, head->size, head->tokens, count, outputs);
    for (int lane = 0; lane < count; lane += LANES)
        for (int64_t feature = 0; feature < attention->head_size; feature += LANES) {
            const int64_t column = head_index * attention->head_size + feature;
            Floats square[LANES];
            UNROLLED for (int line = 0; line < LANES; line++)
                square[line] = load(grid_at(outputs, feature + line, lane).values) * gains[lane / LANES];
            transpose(square);
            for (int query = lane; query < smaller(lane + LANES, count); query++)
                store_first(row_of(&attention->output, rows[query]) + column, square[query - lane],
                            attention->head_size - feature);
        }
}
