// The RMSNorm of the queries or of the keys, in place in the fused Q, K and V.
#include <math.h>

#include "formats.h"
#include "step.h"

typedef struct {
    Rows heads;           // Not padded: other heads follow them.
    const float *weight;  // For each of their features.
    int64_t size;         // How many of this rank's features are normed together.
    int64_t features;     // The same, over all tensor ranks.
    double epsilon;
    int64_t counted;      // 0 where these heads are replicas of another rank's.
    Rows partial, total;  // Where the ranks share a norm: its sum of squares, before and after the all-reduce.
} QkNorm;

static float sum_of_squares(const float *values, int64_t count) {
    Floats totals = {0};
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES) totals = multiply_add(load(values + done), load(values + done), totals);
    float total = sum_lanes(totals)[0];
    for (; done < count; done++) total += values[done] * values[done];
    return total;
}

EXPORT void qk_squares(Thread *thread, const QkNorm *norm) {
    EACH_IN_RANGE(thread, thread->step->rows[0], row)
        *row_of(&norm->partial, row) = norm->counted ? sum_of_squares(row_of(&norm->heads, row), norm->size) : 0;
}

EXPORT void qk_norm(Thread *thread, const QkNorm *shared) {
    const QkNorm norm = *shared;
    EACH_IN_RANGE(thread, thread->step->rows[0], row)
        for (int64_t start = 0; start < norm.heads.width; start += norm.size) {
            float *values = row_of(&norm.heads, row) + start;
            const float *weight = norm.weight + start;
            const float squares = norm.total.values ? *row_of(&norm.total, row) : sum_of_squares(values, norm.size);
            const float gain = 1 / sqrtf(squares / norm.features + (float)norm.epsilon);
            int64_t done = 0;
            for (; done + LANES <= norm.size; done += LANES)
                store(values + done, load(values + done) * gain * load(weight + done));
            for (; done < norm.size; done++) values[done] = values[done] * gain * weight[done];
        }
}
