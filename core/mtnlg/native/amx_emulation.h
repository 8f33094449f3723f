// amx.h's operations on AVX-512, with the hardware's bits, for tests. It aborts where the hardware would fault.
#pragma once

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    Floats tiles[8][AMX_ROWS];
    AmxShapes shapes;
} AmxState;

// Weak, so that all of a library's source files share them.
__attribute__((weak)) _Thread_local AmxState amx_state;
__attribute__((weak)) bool amx_permitted;

#define EMULATED static __attribute__((noinline, unused))

EMULATED void amx_require(bool holds, const char *fault) {
    if (!holds) fprintf(stderr, "AMX fault: %s\n", fault), abort();
}

EXPORT __attribute__((weak)) bool amx_permit(void) { return amx_permitted = true; }
EMULATED void amx_get_shapes(AmxShapes *shapes) { *shapes = amx_state.shapes; }

EMULATED void amx_set_shapes(const AmxShapes *shapes) {
    amx_state = (AmxState){0};
    if (!shapes->palette) return;
    bool valid = shapes->palette == 1 && !memcmp(shapes->reserved, amx_state.shapes.reserved, sizeof shapes->reserved);
    for (int tile = 0; tile < 16; tile++) {
        const int rows = shapes->rows[tile], bytes = shapes->row_bytes[tile];
        valid &= !rows == !bytes && rows <= (tile < 8 ? AMX_ROWS : 0) && bytes <= 64;
    }
    amx_require(valid, "invalid shapes");
    amx_state.shapes = *shapes;
}

// Other shapes would not always fault, but they would give wrong sums.
EMULATED Floats *amx_tile(int tile) {
    const AmxShapes *shapes = &amx_state.shapes;
    amx_require(amx_permitted, "this process has not asked for permission");
    amx_require(shapes->palette, "this thread has loaded no shapes");
    amx_require(tile >= 0 && tile < 8 && shapes->rows[tile] == AMX_ROWS && shapes->row_bytes[tile] == 64,
                "a tile is not 16 rows of 64 bytes");
    return amx_state.tiles[tile];
}

EMULATED void amx_copy(void *to, int64_t to_stride, const void *from, int64_t from_stride) {
    for (int row = 0; row < AMX_ROWS; row++)
        store((uint8_t *)to + row * to_stride, load((const uint8_t *)from + row * from_stride));
}

// Its operands are tiles, never the caller's memory, so the sanitizer has nothing to find.
EMULATED __attribute__((no_sanitize_address)) void amx_multiply(bool bf16, Floats *sums, Floats *inputs, Floats *weights) {
    amx_require(sums != inputs && sums != weights && inputs != weights, "a product names a tile twice");
    unsigned callers_mode, flush_denormals = 0x9FC0;
    __asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(callers_mode) : "m"(flush_denormals) : "memory");
    for (int row = 0; row < AMX_ROWS; row++) {
        Floats even = {0}, odd = {0};
        __m512i whole = (__m512i)sums[row];
        for (int word = 0; word < 16; word++) {
            const Words input = ((const uint32_t *)&inputs[row])[word] + (Words){0}, weight = (Words)weights[word];
            if (bf16) {
                even = multiply_add((Floats)(input << 16), (Floats)(weight << 16), even);
                odd = multiply_add((Floats)(input & 0xFFFF0000), (Floats)(weight & 0xFFFF0000), odd);
            } else whole = _mm512_dpbusd_epi32(whole, (__m512i)weight, (__m512i)input);
        }
        sums[row] = bf16 ? sums[row] + (even + odd) : (Floats)whole;
    }
    __asm__ volatile("ldmxcsr %0" : : "m"(callers_mode) : "memory");
}

#define AMX_LOAD(tile, from, stride) amx_copy(amx_tile(tile), 64, from, stride)
#define AMX_STORE(tile, to, stride) amx_copy(to, stride, amx_tile(tile), 64)
#define AMX_ZERO(tile) ((void)memset(amx_tile(tile), 0, sizeof amx_state.tiles[0]))
#define AMX_INT8(sums, inputs, weights) amx_multiply(false, amx_tile(sums), amx_tile(inputs), amx_tile(weights))
#define AMX_BF16(sums, inputs, weights) amx_multiply(true, amx_tile(sums), amx_tile(inputs), amx_tile(weights))
