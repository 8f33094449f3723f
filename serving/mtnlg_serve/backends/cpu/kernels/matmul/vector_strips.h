// Multiplies strips with tile.h's register tile.
#pragma once

#include "linear.h"
#include "streams.h"
#include "tile.h"

// From here on, arithmetic takes longer than reading the weights, and every tile is full or lacks one row.
#define MANY_ROWS (4 * TILE_ROWS)

// The loops run at least once. If GCC cannot tell, it copies sums between registers inside them.
INLINE void multiply_lines(int rows, bool many, Format format, Tile *tile, const uint8_t *weights, int lines,
                           const uint32_t *inputs, const Sums *sums, Lookahead *ahead) {
    const uint8_t *const end = weights + lines * LINE_BYTES;
    int64_t word = 0;
    NOT_UNROLLED do {
        if (many) {  // Their inputs and sums do not fit in the L1 cache, so the next tile's are fetched too.
            prefetch_far((const void *)ahead->address), ahead->address += ahead->step;
            prefetch((const uint8_t *)inputs + rows * sizeof(Panel) + word * 32);
            prefetch((const uint8_t *)(sums + (is_integer(format) ? 0 : rows)) + word * 32);
        } else look_ahead(STREAMS > 1 && rows <= STREAMED_TILE_ROWS, ahead);
        const uint8_t *columns[MAX_VECTORS];
        UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++)
            columns[vector] = weights + vector * LANES * 4;
        multiply_word(rows, format, tile, columns, 0, inputs + word, sizeof(Panel) / 4);
        weights += LINE_BYTES, word += parts_of(format);
    } while (weights < end);
}

// The same for one group with short sums. A line is so little work that the loop and its prefetches would show, so it
// is unrolled, and prefetches once. `turn` counts a tile's groups.
INLINE void multiply_group(int rows, bool many, Format format, Tile *tile, const uint8_t *weights, const Panel *inputs,
                           int group, int turn, const Sums *sums, Lookahead *ahead) {
    const int lines = GROUP / weights_per_word(format);
    const uint8_t *columns[MAX_VECTORS];
    UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) columns[vector] = weights + vector * LANES * 4;
    if (many) {
        prefetch_far((const void *)ahead->address), prefetch_far((const void *)(ahead->address + 64));
        ahead->address += lines * ahead->step;
        prefetch((const uint8_t *)(inputs + rows) + turn * 64);
        prefetch((const uint8_t *)(sums + rows) + turn * 64);
    }
    UNROLLED for (int line = 0; line < lines; line++) {
        if (!many) look_ahead(STREAMS > 1 && rows <= STREAMED_TILE_ROWS, ahead);
        multiply_word(rows, format, tile, columns, line * LINE_BYTES,
                      inputs->words + group * (GROUP / 4) + line * parts_of(format), sizeof(Panel) / 4);
    }
}

// Floats add to the sums in memory directly. Integers are summed exactly first, over the inputs that share a scale.
INLINE void multiply_tile(int rows, bool many, Format format, const uint8_t *weights, int lines, const Panel *inputs,
                          Sums *sums, Lookahead *ahead) {
    const int group_lines = has_groups(format) ? GROUP / weights_per_word(format) : lines;
    const int groups = has_groups(format) ? lines / group_lines : 1;
    for (int column = 0; column < STRIP; column += tile_vectors(rows) * LANES)
        for (int group = 0; group < groups; group++) {
            const uint8_t *start = weights + group * strip_bytes(format, GROUP);
            const uint16_t *int4_scales = (const uint16_t *)(start + group_lines * LINE_BYTES) + column;
            Tile tile;
            EACH_SUM(rows, row, vector) {
                const float *sum = &sums[row][column + vector * LANES];
                tile.sums[row][vector] =
                    is_integer(format) ? first_sum(&inputs[row].offsets[group]) : load(sum);
            }
            if (has_short_sums(format))
                multiply_group(rows, many, format, &tile, start + column * 4, inputs, group, column / 2 + group, sums,
                               ahead);
            else
                multiply_lines(rows, many, format, &tile, start + column * 4, group_lines,
                               inputs->words + group * group_lines * parts_of(format), sums, ahead);
            // Otherwise GCC keeps a second copy of the sums from group to group, on the stack.
            if (has_short_sums(format)) __asm__ volatile("" ::: "memory");
            UNROLLED for (int row = 0; row < rows; row++) {
                const Floats scale = splat(inputs[row].scales[group]);
                UNROLLED for (int vector = 0; vector < tile_vectors(rows); vector++) {
                    float *sum = &sums[row][column + vector * LANES];
                    Floats result = take_sum(tile.sums[row][vector]);
                    if (has_short_sums(format)) result = widen_sums(result);
                    if (is_integer(format)) result = to_floats((Ints)result);
                    if (format == INT4) result *= load_bf16(int4_scales + vector * LANES);
                    store(sum, is_integer(format) ? multiply_add(result, scale, load(sum)) : result);
                }
            }
        }
}

// Widens a panel of bf16 weights into fp32 once, for a CPU on which each tile would have to do so again.
INLINE void widen_panel(const uint8_t *weights, int lines, Work *work) {
    for (int line = 0; line < lines; line++)
        UNROLLED for (int column = 0; column < STRIP; column += LANES) UNROLLED for (int part = 0; part < 2; part++)
            store(&work->widened[2 * line + part][column],
                  (Floats)part_of(BF16, (Words)load(weights + line * LINE_BYTES + column * 4), part));
}

// `inputs` are the first panels of `rows` rows, out of `all_rows`. `next` is what this thread will read next. The
// prefetches for a panel are spread evenly over the tiles that work on an earlier one. A tile's outputs are fetched
// before its last panel and written right after it, so that no step only waits for memory.
INLINE void multiply_with_vectors(Format format, Strips strips, int64_t width, const Panel *inputs, int rows,
                                  int64_t all_rows, Work *work, Strips next, const Epilogue epilogues[]) {
    const int passes = divide_up(rows, TILE_ROWS) * STRIP / (tile_vectors(next_tile_rows(rows)) * LANES);
    const int64_t panel_bytes = strip_bytes(format, panel_inputs(format));
    const bool many = format != INT4 && rows >= MANY_ROWS, widens = format == BF16 && parts_of(format) == 2;
    const int panel_lines = many && widens ? PANEL_WORDS : panel_inputs(format) / weights_per_word(format);
    const uintptr_t step = divide_up(panel_bytes / panel_lines, passes);
    if (rows > STREAMED_TILE_ROWS) next.count = 1;
    for (int64_t left = width, done = 0; left > 0;
         left -= panel_inputs(format), done += panel_bytes, inputs += all_rows) {
        const int lines = smaller(left, panel_inputs(format)) / weights_per_word(format);
        const bool last = left <= panel_inputs(format);
        Lookahead ahead = lookahead_from(format, strips, done, next, step);
        for (int stream = 0; stream < (STREAMS > 1 ? strips.count : 1); stream++) {
            const uint8_t *weights = strips.weights + stream * strips.bytes + done;
            if (many && widens) widen_panel(weights, lines, work);
            for (int row = 0, count; row < rows; row += count) {
                Sums *sums = work->sums + stream * rows + row;
                count = next_tile_rows(rows - row);
                for (int each = row; last && each < row + count; each++) prefetch_outputs(epilogues + stream, each);
#define MANY(rows)                                                                                                     \
    multiply_tile(rows, true, widens ? FP32 : format, widens ? (const uint8_t *)work->widened : weights,               \
                  lines << widens, inputs + row, sums, &ahead)
                if (!many) WITH_ROWS(count, multiply_tile, false, format, weights, lines, inputs + row, sums, &ahead);
                else if (count == TILE_ROWS) MANY(TILE_ROWS);
                else MANY(TILE_ROWS - 1);
                if (last) finish_tile(epilogues + stream, sums, row, count);
            }
        }
        if (STREAMS > 1 && rows <= STREAMED_TILE_ROWS) complete(&ahead);
    }
}
