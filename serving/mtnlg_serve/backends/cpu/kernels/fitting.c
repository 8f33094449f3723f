// The inner loops of quantizing weights.
#include "pool.h"
#include "rotation.h"
#include "short_sums.h"

// Rotates each row in place, and gives the smallest scale at which it can be int8: not finite if the row is not.
EXPORT void rotate_rows(float *values, int64_t rows, int64_t width, float *scales) {
    for (int64_t row = 0; row < rows; row++, values += width) {
        rotate_all(values, width);
        Floats peak = splat(1e-30f), squares = {0};
        for (int64_t column = 0; column < width; column += LANES) peak = max_magnitude(peak, load(values + column));
        peak = max_magnitude_lanes(peak);
        // A power of two rounds nothing, so a rank's part of a row gives the norms that the whole row does.
        const Floats unit = (Floats)((Words)peak & 0x7F800000);
        for (int64_t column = 0; has_short_sums(INT8) && column < width; column += GROUP)
            squares = maximum(squares, squared_norms(values + column, 1 / unit));
        scales[row] = maximum(__builtin_sqrtf(max_lanes(squares)[0]) / INT8_WEIGHT_NORM * unit, peak / 127)[0];
    }
}

typedef struct {
    float *weights;  // [groups][GROUP]; they become their codes.
    float *scales;
    int64_t groups;  // A multiple of 16.
} Int4Fit;

// INT4_LEVELS are this curve's values at the steps from -8 to 7. It suits bell-shaped weights, and is easy to invert.
INLINE Floats level_of(Floats step) {
    return round_nearest(5.1f * step / multiply_add(absolute(step), splat(-0.045f), splat(1)));
}

INLINE Floats step_near(Floats level) {
    Floats step = level / multiply_add(absolute(level), splat(0.045f), splat(5.1f));
    return round_nearest(minimum(maximum(step, splat(-8)), splat(7)));
}

// Each lane works on a group of its own. Each candidate scale puts the largest weight near the lowest level.
static Floats fit_groups(Floats weights[GROUP]) {
    Floats extreme = splat(1e-30f), energy = {0};
    for (int index = 0; index < GROUP; index++) {
        extreme = choose(absolute(weights[index]) > absolute(extreme), weights[index], extreme);
        energy = multiply_add(weights[index], weights[index], energy);
    }
    Floats best_inverse = {0}, best_fit = {0}, scale = {0};
    for (float lowest = -53; lowest >= -75; lowest -= 2) {
        Floats inverse = lowest / extreme, dot = {0}, norm = {0};
        for (int index = 0; index < GROUP; index++) {
            Floats level = level_of(step_near(weights[index] * inverse));
            // Large weights matter more, so their errors count for more.
            Floats weighted = level * multiply_add(weights[index], weights[index], energy * (1.0f / GROUP));
            dot = multiply_add(weighted, weights[index], dot);
            norm = multiply_add(weighted, level, norm);
        }
        const Floats fit = dot / norm * dot;
        best_inverse = choose(fit > best_fit, inverse, best_inverse);
        scale = choose(fit > best_fit, dot / norm, scale);
        best_fit = maximum(fit, best_fit);
    }
    for (int index = 0; index < GROUP; index++) weights[index] = step_near(weights[index] * best_inverse) + 8;
    return scale;
}

EXPORT void fit_int4(Thread *thread, const Int4Fit *fit) {
    EACH_IN_RANGE (thread, fit->groups / LANES, batch) {
        float (*groups)[GROUP] = (void *)(fit->weights + batch * LANES * GROUP);
        Floats weights[GROUP];
        for (int lane = 0; lane < LANES; lane++)
            for (int index = 0; index < GROUP; index++) weights[index][lane] = groups[lane][index];
        store(fit->scales + batch * LANES, fit_groups(weights));
        for (int lane = 0; lane < LANES; lane++)
            for (int index = 0; index < GROUP; index++) groups[lane][index] = weights[index][lane];
    }
}
