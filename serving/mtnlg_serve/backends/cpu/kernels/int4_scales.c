// Chooses the scale of each group of int4 weights, for the least squared error. Each lane works on a group of its own.
#include "formats.h"
#include "pool.h"

#define GROUP 32

typedef struct {
    const float *weights;  // [groups][GROUP]
    float *scales;
    int64_t groups;  // A multiple of 16.
} Int4Scales;

static Floats best_scales(const Floats weights[GROUP]) {
    Floats extreme = splat(1e-30f);
    for (int index = 0; index < GROUP; index++)
        extreme = choose(absolute(weights[index]) > absolute(extreme), weights[index], extreme);
    Floats best = extreme / -8, best_gain = {0};
    // The levels run from -8 to 7. Each trial puts the extreme weight near -8 and refits the scale to its levels.
    for (float level = -7; level >= -9; level -= 0.25f) {
        Floats inverse = level / extreme, product = {0}, norm = {0};
        for (int index = 0; index < GROUP; index++) {
            Floats whole = nearest_whole(minimum(maximum(weights[index] * inverse, splat(-8)), splat(7)));
            Floats weighted = whole * absolute(weights[index]);  // Large weights matter more.
            product = multiply_add(weighted, weights[index], product);
            norm = multiply_add(weighted, whole, norm);
        }
        Floats scale = product / norm, gain = scale * product;
        best = choose(gain > best_gain, scale, best);
        best_gain = maximum(gain, best_gain);
    }
    return best;
}

EXPORT void fit_int4_scales(Thread *thread, const Int4Scales *fit) {
    EACH_OF_SHARE(thread, fit->groups / LANES, batch) {
        Floats weights[GROUP];
        for (int lane = 0; lane < LANES; lane++)
            for (int index = 0; index < GROUP; index++)
                weights[index][lane] = fit->weights[(batch * LANES + lane) * GROUP + index];
        store(fit->scales + batch * LANES, best_scales(weights));
    }
}
