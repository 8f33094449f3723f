// The reductions over a rank's logits that backends/base.py specifies.
#include <math.h>

#include "formats.h"
#include "functions.h"
#include "pool.h"

#define MAX_NOISE 23  // Above -log(2^-33), that of the smallest uniform.

typedef struct {
    int64_t row;
    double temperature;
    uint64_t key;
    double floor;
} SampleQuery;

typedef struct {
    double score, logit;
    int64_t token;
} SampleResult;

typedef struct {
    int64_t row;
    double temperature, threshold;
} MassQuery;

typedef struct {
    double top, total, above;
    int64_t count_above;
} MassResult;

typedef struct {
    Rows logits;
    int64_t first_id, count;
    const void *queries;
    void *results;
} Reduction;

INLINE Floats logits_at(const float *row, int64_t start, int64_t width) {
    Floats logits = load(row + start);
    return start + LANES <= width ? logits
                                  : choose(lane_numbers() < (int32_t)(width - start), logits, splat(-INFINITY));
}

INLINE float top_of(const float *row, int64_t width) {
    Floats tops[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    for (int64_t start = 0; start < width; start += 4 * LANES) UNROLLED for (int index = 0; index < 4; index++)
            tops[index] = maximum(logits_at(row, start + index * LANES, width), tops[index]);
    return max_lanes(maximum(maximum(tops[0], tops[1]), maximum(tops[2], tops[3])))[0];
}

static SampleResult highest(const float *row, int64_t width, int64_t first_id, float floor) {
    const float top = top_of(row, width);
    if (!(top > floor)) return (SampleResult){-INFINITY, -INFINITY, -1};
    const Floats just_below = splat(fminf(nextafterf(top, -INFINITY), top - 1e-30f));  // Never a denormal.
    int64_t index = 0;
    while (!any_above(logits_at(row, index, width), just_below)) index += LANES;
    while (row[index] != top) index++;
    return (SampleResult){top, top, first_id + index};
}

INLINE Words mix(Words x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    x = (x ^ x >> 15) * 0x846CA68B;
    return x ^ x >> 16;
}

static SampleResult highest_with_noise(const float *row, int64_t width, int64_t first_id, const SampleQuery *query) {
    const float temperature = query->temperature, floor = query->floor, inverse = 1 / temperature;
    SampleResult best = {-INFINITY, -INFINITY, -1};
    Floats to_beat = splat(-INFINITY), hopeless = splat(floor);
    for (int64_t start = 0; start < width; start += LANES) {
        const Floats logits = logits_at(row, start, width);
        if (!any_above(logits, hopeless)) continue;
        const Words ids = (Words)lane_numbers() + (uint32_t)(first_id + start);
        const Words bits = mix(mix(ids ^ (uint32_t)query->key) + (uint32_t)(query->key >> 32));
        // The noise is below -log(uniform), and a float's bits bound its logarithm. So few tokens need the real thing.
        const Floats log2_of_bits = to_floats((Ints)(to_floats((Ints)(bits >> 1)) + 0.25f)) * 0x1p-23f - 126;
        const Floats scaled = logits * inverse, slack = multiply_add(absolute(scaled), splat(1e-6f), splat(1e-3f));
        const Floats bound =
            choose(logits > floor, scaled + slack + (32 - log2_of_bits) * (1 / LOG2_E), splat(-INFINITY));
        if (!any_above(bound, to_beat)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!(bound[lane] > best.score)) continue;
            const double uniform = fmin((bits[lane] + 0.5) * 0x1p-32, 1 - 0x1p-24);
            const float score = logits[lane] / temperature - (float)log(-log1p(-uniform));
            if (score > best.score) best = (SampleResult){score, logits[lane], ids[lane]};
        }
        to_beat = splat(best.score);
        const float reach = (best.score - MAX_NOISE - 1e-5f * fabsf(best.score)) * temperature;
        if (reach > floor) hopeless = splat(reach);
    }
    return best;
}

EXPORT void find_best(Thread *thread, const Reduction *reduction) {
    const int64_t width = reduction->logits.width;
    EACH_IN_RANGE(thread, reduction->count, index) {
        const SampleQuery *query = (const SampleQuery *)reduction->queries + index;
        const float *row = row_of(&reduction->logits, query->row);
        ((SampleResult *)reduction->results)[index] = query->temperature > 0
                                                  ? highest_with_noise(row, width, reduction->first_id, query)
                                                  : highest(row, width, reduction->first_id, query->floor);
    }
}

static MassResult mass_of(const float *row, int64_t width, const MassQuery *query) {
    const float top = top_of(row, width), threshold = query->threshold, gain = LOG2_E / query->temperature;
    MassResult mass = {top, 0, 0, 0};
    if (top == -INFINITY) return mass;
    // Short runs in fp32, joined in fp64: one long fp32 sum would drop the many tiny terms.
    for (int64_t run = 0; run < width; run += 64 * LANES) {
        Floats total = {0}, above = {0};
        Ints count = {0};
        for (int64_t start = run; start < smaller(width, run + 64 * LANES); start += LANES) {
            const Floats logits = logits_at(row, start, width), weights = power_of_two((logits - top) * gain);
            total += weights;
            above += choose(logits > threshold, weights, splat(0));
            count -= logits > threshold;
        }
        mass.total += sum_lanes(total)[0], mass.above += sum_lanes(above)[0];
        mass.count_above += (int64_t)sum_lanes(to_floats(count))[0];
    }
    return mass;
}

EXPORT void find_mass(Thread *thread, const Reduction *reduction) {
    EACH_IN_RANGE(thread, reduction->count, index) {
        const MassQuery *query = (const MassQuery *)reduction->queries + index;
        ((MassResult *)reduction->results)[index] =
            mass_of(row_of(&reduction->logits, query->row), reduction->logits.width, query);
    }
}
