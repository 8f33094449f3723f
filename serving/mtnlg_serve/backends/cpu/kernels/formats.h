// How weights and their inputs are laid out. packing.py writes the weights.
//
// A matrix is cut into strips of 64 outputs. A strip is a run of lines, each with one 32-bit word for every output.
// A word holds the weights of 1 (fp32), 2, 4 or 8 (int4) inputs in a row. Integers are stored unsigned, with an offset.
// An int4 strip has 64 bf16 scales after the lines of every 32 inputs. int8 weights are stored rotated (rotation.h).
//
// Where the CPU cannot multiply weights as narrow as they are stored, a word is used in parts: part p is every
// `parts`-th weight from the p-th on, masked to the width of an input.
#pragma once

#include "vector.h"

typedef enum { FP32, BF16, INT8, INT4, INT16, KV_INT8 } Format;  // No weights have the last two: they are attention's.

#define STRIP 64
#define LINE_BYTES (STRIP * 4)
#define PANEL_WORDS 64
#define MAX_PANEL_INPUTS (PANEL_WORDS * 4)
#define GROUP 32
#define INT4_GROUP_BYTES (GROUP / 8 * LINE_BYTES + STRIP * 2)

// What the 16 int4 codes stand for, with the offset. They are closer near 0, where most weights are: see fitting.c.
#define INT4_LEVELS 0, 12, 22, 31, 39, 46, 53, 59, 64, 69, 75, 82, 89, 97, 106, 116

// A panel is 64 words of one encoded input row. A buffer is [panel][row], so a tile finds its rows side by side.
typedef struct {
    uint32_t words[PANEL_WORDS];
    float scales[8];     // Of integer inputs: one for the panel, or one for each group.
    int32_t offsets[8];  // Likewise: what cancels the weights' offset.
} __attribute__((aligned(64))) Panel;
#define SPARE_PANELS 15  // At a buffer's end. An AMX tile reads 16 rows, however few are in use.

INLINE bool is_integer(Format format) { return format >= INT8; }
INLINE int weight_bits(Format format) { return format == INT16 ? 16 : format == KV_INT8 ? 8 : 32 >> format; }
INLINE int weights_per_word(Format format) { return 32 / weight_bits(format); }
INLINE int stored_offset(Format format) { return format == INT16 ? 0 : format == INT4 ? 64 : 128; }

// The offset that is left in a product. Arm's dot product takes signed bytes, so int8 weights lose theirs as they load.
INLINE int weight_offset(Format format) {
#if defined(__ARM_FEATURE_DOTPROD)
    if (weight_bits(format) == 8) return 0;
#endif
    return stored_offset(format);
}

INLINE int64_t strip_bytes(Format format, int64_t inputs) {
    return format == INT4 ? inputs / GROUP * INT4_GROUP_BYTES : inputs / weights_per_word(format) * LINE_BYTES;
}

INLINE int input_bits(Format format) {
#if defined(BF16_PAIRS)
    if (format == BF16) return 16;
#elif defined(__ARM_FEATURE_DOTPROD)
    if (weight_bits(format) <= 8) return 8;
#endif
    if (format == KV_INT8) return LANES == 16 ? 8 : 16;  // AVX2's byte multiply would saturate.
    if (format == INT8 || format == INT4) return LANES >= 8 ? 8 : 16;
    return format == INT16 ? 16 : 32;
}

// Whether a matmul sums in 16 bits: see short_sums.h.
INLINE bool has_short_sums(Format format) { return LANES == 8 && (format == INT8 || format == INT4); }

// Whether each group of inputs has its own scale, or the whole panel one.
INLINE bool has_groups(Format format) { return format == INT4 || has_short_sums(format); }

INLINE int parts_of(Format format) { return input_bits(format) / weight_bits(format); }
INLINE int panel_inputs(Format format) { return PANEL_WORDS * 32 / input_bits(format); }

// Calls `function` with the format as a constant, so that each format gets code of its own.
#define WITH_FORMAT(format, function, ...)                                                                             \
    ((format) == FP32   ? function(FP32, __VA_ARGS__)                                                                  \
     : (format) == BF16 ? function(BF16, __VA_ARGS__)                                                                  \
     : (format) == INT8 ? function(INT8, __VA_ARGS__)                                                                  \
                        : function(INT4, __VA_ARGS__))

typedef struct {
    const uint8_t *strips;
    const float *scales;             // Of each output; 1 unless int8.
    const float *centres, *spreads;  // Of each input, or NULL: a weight is (stored + centre) x spread.
    int64_t format;
    int64_t inputs;  // Padded to a multiple of 64.
} Matrix;

// Rows of fp32, padded with zeros to a multiple of 64.
typedef struct {
    float *values;
    int64_t width, stride;
} Rows;

INLINE float *row_of(const Rows *rows, int64_t row) { return rows->values + row * rows->stride; }
