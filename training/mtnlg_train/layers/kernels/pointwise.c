// The two element-wise passes that cost most in torch, on contiguous fp32 or bf16.
#include <math.h>

#include "functions.h"

#define RUN 4096  // Elements that a thread takes at a time.

// `count` may be below LANES; the other lanes then read as `rest`.
INLINE Floats read_at(const void *source, int64_t at, int64_t count, bool bf16, float rest) {
    if (count >= LANES) return bf16 ? load_bf16((const uint16_t *)source + at) : load((const float *)source + at);
    Floats padded = {0};
    memcpy(&padded, (const char *)source + at * (bf16 ? 2 : 4), count * (bf16 ? 2 : 4));
    return choose(lane_numbers() < (int32_t)count, bf16 ? load_bf16(&padded) : padded, splat(rest));
}

INLINE void write_at(void *target, int64_t at, int64_t count, bool bf16, Floats values) {
    Floats padded;
    void *place = (char *)target + at * (bf16 ? 2 : 4), *whole = count >= LANES ? place : &padded;
    if (bf16) store_bf16(whole, values);
    else store(whole, values);
    if (count < LANES) memcpy(place, &padded, count * (bf16 ? 2 : 4));
}

INLINE Floats gelu_tanh_slope(Floats x) {
    const float linear = 2 * 0.79788456f, cubic = 0.044715f * linear;
    const Floats square = x * x, exponent = x * multiply_add(square, splat(-cubic * LOG2_E), splat(-linear * LOG2_E));
    const Floats gate = logistic_gate(splat(1), exponent);
    return multiply_add(x * gate * (1 - gate), multiply_add(square, splat(3 * cubic), splat(linear)), gate);
}

// The tanh form of GELU; or, given the gradient of its output, that of its input.
EXPORT void gelu_tanh(const void *inputs, const void *gradient, void *result, int64_t count, int64_t bf16,
                      int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > 8 * RUN)
    for (int64_t start = 0; start < count; start += RUN) {
        for (int64_t at = start; at < smaller(start + RUN, count); at += LANES) {
            const Floats x = read_at(inputs, at, count - at, bf16, 0);
            write_at(result, at, count - at, bf16,
                     gradient ? read_at(gradient, at, count - at, bf16, 0) * gelu_tanh_slope(x) : activate(GELU_TANH, x));
        }
    }
}

// Replaces each logit by exp(logit - its row's top), and sums the rows.
EXPORT void exponentiate(void *logits, const float *tops, float *sums, int64_t rows, int64_t columns, int64_t bf16,
                         int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * columns > 8 * RUN)
    for (int64_t row = 0; row < rows; row++) {
        Floats sum = {0};
        for (int64_t start = 0; start < columns; start += RUN / 8) {  // Short sums lose less to rounding.
            Floats part = {0};
            for (int64_t column = start; column < smaller(start + RUN / 8, columns); column += LANES) {
                const int64_t at = row * columns + column, left = columns - column;
                const Floats weight = power_of_two((read_at(logits, at, left, bf16, -INFINITY) - tops[row]) * LOG2_E);
                write_at(logits, at, left, bf16, weight);
                part += weight;
            }
            sum += part;
        }
        sums[row] = sum_lanes(sum)[0];
    }
}
