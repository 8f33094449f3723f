// The Hadamard transform of 64 values, which spreads an outlier evenly over all of them.
//
// Applied twice it multiplies by 64, so rotated inputs times rotated weights / 64 give the same matmul. Rotated
// values lose less when rounded, even with one scale for 256 inputs; and the fewer scales, the faster the matmul.
#pragma once

#include "formats.h"

#define STRIP_VECTORS (STRIP / LANES)

INLINE void rotate(Floats values[STRIP_VECTORS]) {
    UNROLLED for (int level = 1; level < LANES; level *= 2) {
        const Floats signs = choose((lane_numbers() & level) != 0, splat(-1), splat(1));
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++)
            values[vector] = multiply_add(values[vector], signs, swap_lanes(values[vector], level));
    }
    UNROLLED for (int level = 1; level < STRIP_VECTORS; level *= 2)
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++)
            if (!(vector & level)) {
                const Floats first = values[vector], second = values[vector + level];
                values[vector] = first + second, values[vector + level] = first - second;
            }
}

// In place. Gives each lane's largest magnitude.
INLINE Floats rotate_all(float *values, int64_t count) {
    Floats peak = {0};
    for (float *strip = values; strip < values + count; strip += STRIP) {
        Floats vectors[STRIP_VECTORS];
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) vectors[vector] = load(strip + vector * LANES);
        rotate(vectors);
        UNROLLED for (int vector = 0; vector < STRIP_VECTORS; vector++) {
            store(strip + vector * LANES, vectors[vector]);
            peak = maximum(peak, absolute(vectors[vector]));
        }
    }
    return peak;
}
