// AMX's tile operations, for the variants that define WITH_AMX. All eight tiles have 16 rows of 64 bytes.
//
// A product adds `inputs` [row][word] times `weights` [word][column] to `sums` [row][column]. Rows do not mix, and
// nor do columns, so the unused ones may hold anything; but all 16 rows are read or written. Strides count bytes.
// Tile numbers must be literals.
#pragma once

#include "vector.h"

#define AMX_ROWS 16

#if defined(WITH_AMX)
typedef struct {
    uint8_t palette, start_row, reserved[14];  // Palette 0 means that the thread uses no tiles.
    uint16_t row_bytes[16];
    uint8_t rows[16];
} AmxShapes;

#if defined(EMULATE_AMX)
#include "amx_emulation.h"
#else
#include <sys/syscall.h>
#include <unistd.h>

// Once in each process, before any tile is touched. False if Linux refuses.
EXPORT __attribute__((weak)) bool amx_permit(void) {
    const int request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

// Assembly, because gcc 12's intrinsics do not declare the memory that they read.
INLINE void amx_get_shapes(AmxShapes *shapes) { __asm__ volatile("sttilecfg %0" : "=m"(*shapes)); }
INLINE void amx_set_shapes(const AmxShapes *shapes) { __asm__ volatile("ldtilecfg %0" : : "m"(*shapes)); }

#define AMX_LOAD(tile, from, stride)                                                                                   \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((int64_t)(stride)) : "memory")
#define AMX_STORE(tile, to, stride)                                                                                    \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((int64_t)(stride)) : "memory")
#define AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
// Signed inputs by unsigned weights, four to a word. The sums are exact, so they equal VNNI's.
#define AMX_INT8(sums, inputs, weights) __asm__ volatile("tdpbsud %%tmm" #weights ", %%tmm" #inputs ", %%tmm" #sums ::)
// Two to a word. Even and odd terms are summed apart, so the bits differ from those of any vector instruction.
#define AMX_BF16(sums, inputs, weights) __asm__ volatile("tdpbf16ps %%tmm" #weights ", %%tmm" #inputs ", %%tmm" #sums ::)
#endif

// Each thread puts its work between these two. oneDNN shares threads with us, and has shapes of its own.
INLINE AmxShapes amx_begin(void) {
    static const AmxShapes ours = {.palette = 1, .row_bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = AMX_ROWS}};
    AmxShapes before;
    amx_get_shapes(&before);
    amx_set_shapes(&ours);
    return before;
}

INLINE void amx_end(AmxShapes before) { amx_set_shapes(&before); }

INLINE void amx_zero_sums(void) {
    AMX_ZERO(0);
    AMX_ZERO(1);
    AMX_ZERO(2);
    AMX_ZERO(3);
}

#else
typedef bool AmxShapes;
static inline bool amx_permit(void) { return true; }
INLINE AmxShapes amx_begin(void) { return false; }
INLINE void amx_end(AmxShapes before) {}
#endif
