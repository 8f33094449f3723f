// Vectors as wide as the target allows. Each variant is these same sources, compiled with other -m flags.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512VNNI__)
#define LANES 16
#define INTRINSIC(name) _mm512_##name
typedef __m512i NativeInts;
#elif defined(__AVX2__)
#define LANES 8
#define INTRINSIC(name) _mm256_##name
typedef __m256i NativeInts;
#else
#define LANES 4
#endif

// Whether matmuls take bf16 inputs, two to a word.
#if defined(__AVX512BF16__) || defined(WITH_AMX)
#define BF16_PAIRS
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#define VECTOR_OF(type) __attribute__((vector_size(LANES * sizeof(type))))

typedef float Floats VECTOR_OF(float);
typedef int32_t Ints VECTOR_OF(int32_t);
typedef uint32_t Words VECTOR_OF(uint32_t);
typedef uint16_t Halves VECTOR_OF(uint16_t);
typedef uint8_t Bytes VECTOR_OF(uint8_t);

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

INLINE Floats load(const void *source) {
    Floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

INLINE void store(void *target, Floats values) { memcpy(target, &values, sizeof values); }
INLINE void prefetch(const void *address) { __builtin_prefetch(address); }

// Only as far as the L2 cache, which can await more lines at once.
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }

INLINE void prefetch_bytes(const void *start, int64_t count) {
    for (int64_t offset = 0; offset < count; offset += 64) prefetch((const uint8_t *)start + offset);
}

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE Ints splat_word(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return word + (Ints){0};
}

// A literal, so that the masks and shuffles that are made from it are constants too.
INLINE Ints lane_numbers(void) {
#if LANES == 16
    return (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif LANES == 8
    return (Ints){0, 1, 2, 3, 4, 5, 6, 7};
#else
    return (Ints){0, 1, 2, 3};
#endif
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats absolute(Floats values) { return (Floats)((Ints)values & INT32_MAX); }

// The compiler may not fuse on its own (-ffp-contract=off), so every tile shape rounds alike.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if LANES > 4
    return INTRINSIC(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

// These two give `b` where either is NaN.
INLINE Floats maximum(Floats a, Floats b) {
#if LANES > 4
    return INTRINSIC(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE Floats minimum(Floats a, Floats b) {
#if LANES > 4
    return INTRINSIC(min_ps)(a, b);
#else
    return choose(a < b, a, b);
#endif
}

// The larger of `peak` and the magnitude of `values`. Compared as integers, a NaN is larger than any, and so stays.
INLINE Floats max_magnitude(Floats peak, Floats values) {
#if LANES > 4
    return (Floats)INTRINSIC(max_epi32)((NativeInts)peak, (NativeInts)absolute(values));
#else
    return choose((Ints)peak > (Ints)absolute(values), peak, absolute(values));
#endif
}

INLINE bool any_above(Floats a, Floats b) {
#if LANES == 16
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif LANES == 8
    return _mm256_movemask_ps((Floats)(a > b));
#else
    Ints above = a > b;
    return above[0] | above[1] | above[2] | above[3];
#endif
}

// `indices` counts through the lanes of `first`, and on through those of `second`.
INLINE Floats shuffle(Floats first, Floats second, Ints indices) {
#if defined(__clang__)
    Floats shuffled;
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        shuffled[lane] = (indices[lane] < LANES ? first : second)[indices[lane] % LANES];
    return shuffled;
#else
    return __builtin_shuffle(first, second, indices);
#endif
}

INLINE Floats swap_lanes(Floats values, int distance) { return shuffle(values, values, lane_numbers() ^ distance); }

INLINE void transpose(Floats square[LANES]) {
    UNROLLED for (int level = 1; level < LANES; level *= 2) UNROLLED for (int row = 0; row < LANES; row++)
        if (!(row & level)) {
            const Ints indices = lane_numbers() + (((lane_numbers() & level) != 0) & (LANES - level));
            const Floats first = square[row], second = square[row + level];
            square[row] = shuffle(first, second, indices);
            square[row + level] = shuffle(first, second, indices + level);
        }
}

// The reductions leave their result in every lane.
INLINE Floats sum_lanes(Floats values) {
    UNROLLED for (int level = 1; level < LANES; level *= 2) values += swap_lanes(values, level);
    return values;
}

INLINE Floats max_lanes(Floats values) {
    UNROLLED for (int level = 1; level < LANES; level *= 2) values = maximum(values, swap_lanes(values, level));
    return values;
}

INLINE Floats max_magnitude_lanes(Floats peak) {
    UNROLLED for (int level = 1; level < LANES; level *= 2) peak = max_magnitude(peak, swap_lanes(peak, level));
    return peak;
}

// Adding this to a float below 2^22 rounds it to a whole number, which then stands in the low bits.
#define ROUNDER 12582912.0f

INLINE Floats round_nearest(Floats values) { return values + ROUNDER - ROUNDER; }

// The low half, or the low byte, of each lane. GCC's own conversion goes lane by lane.
INLINE Halves low_halves(Words words) {
#if LANES == 16
    return (Halves)_mm512_cvtepi32_epi16((__m512i)words);
#elif LANES == 8
    const __m256i low = (__m256i)(words & 0xFFFF);
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
    return __builtin_convertvector(words, Halves);
#endif
}

INLINE Bytes low_bytes(Words words) {
#if LANES == 16
    return (Bytes)_mm512_cvtepi32_epi8((__m512i)words);
#elif LANES == 8
    const __m128i halves = (__m128i)low_halves(words & 0xFF);
    return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#else
    return __builtin_convertvector(words, Bytes);
#endif
}

INLINE Halves to_bf16(Floats values) {
#if defined(__AVX512BF16__)
    return (Halves)_mm512_cvtneps_pbh(values);
#else
    Words bits = (Words)values;
#if defined(EMULATE_AMX)  // Like the instruction, it keeps every NaN and flushes denormals.
    bits = (Words)choose(values != values, (Floats)((bits | 1 << 22) & 0xFFFF0000), values);
    bits &= (Words)((bits & 0x7F800000) != 0) | 1u << 31;
#endif
    return low_halves((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

INLINE Words widen(Halves halves) {
#if LANES == 16
    return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif LANES == 8
    return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, Words);
#endif
}

INLINE Floats load_bf16(const void *source) {
    Halves halves;
    memcpy(&halves, source, sizeof halves);
    return (Floats)(widen(halves) << 16);
}

INLINE void store_bf16(void *target, Floats values) {
    Halves halves = to_bf16(values);
    memcpy(target, &halves, sizeof halves);
}
