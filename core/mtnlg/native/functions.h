// The exponential and the activations, to about fp32's precision.
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504089f

typedef enum { IDENTITY, GELU, GELU_TANH, RELU, SILU, RELU2, ROUGH_GELU } Activation;

// 2^x for x up to 127. It is exactly 0 from -127 down, so that a masked score counts for nothing.
INLINE Floats power_of_two(Floats x) {
    x = maximum(splat(-127), x);
    Floats shifted = x + (ROUNDER + 127), fraction = x - (shifted - (ROUNDER + 127));
    Floats series = splat(1.5403530e-4f);
    series = multiply_add(series, fraction, splat(1.3400432e-3f));
    series = multiply_add(series, fraction, splat(9.6181291e-3f));
    series = multiply_add(series, fraction, splat(5.5503272e-2f));
    series = multiply_add(series, fraction, splat(2.4022651e-1f));
    series = multiply_add(series, fraction, splat(6.9314720e-1f));
    series = multiply_add(series, fraction, splat(1));
    return series * (Floats)((Words)shifted << 23);
}

// The same to 1e-4, for results that are to be rounded to bf16.
INLINE Floats rough_power_of_two(Floats x) {
    x = maximum(splat(-127), x);
    Floats shifted = x + (ROUNDER + 127), fraction = x - (shifted - (ROUNDER + 127));
    Floats series = multiply_add(splat(0.05500893f), fraction, splat(0.24221096f));
    series = multiply_add(series, fraction, splat(0.69328293f));
    return multiply_add(series, fraction, splat(1)) * (Floats)((Words)shifted << 23);
}

// x / (1 + 2^exponent)
INLINE Floats logistic_gate(Floats x, Floats exponent) { return x / (1 + power_of_two(minimum(splat(64), exponent))); }

// Through formula 7.1.26 of Abramowitz and Stegun for the error function.
INLINE Floats exact_gelu(Floats x) {
    Floats t = 1 / multiply_add(absolute(x), splat(0.3275911f * 0.70710678f), splat(1));
    Floats series = multiply_add(t, splat(1.061405429f), splat(-1.453152027f));
    series = multiply_add(series, t, splat(1.421413741f));
    series = multiply_add(series, t, splat(-0.284496736f));
    series = multiply_add(series, t, splat(0.254829592f));
    Floats tail = 0.5f * series * t * power_of_two(x * x * (-0.5f * LOG2_E));
    return x * choose(x > 0, 1 - tail, tail);
}

// The same to 2e-4, for results that are to be rounded to integers. The polynomial is a minimax fit up to 3.9.
INLINE Floats rough_gelu(Floats x) {
    static const float terms[] = {-1.780399600e-6f, 5.142087129e-5f,  -8.461803966e-4f,
                                  8.921520424e-3f,  -6.488674949e-2f, 3.981006637e-1f};
    const Floats held = minimum(splat(3.9f), maximum(splat(-3.9f), x)), square = held * held;
    Floats series = splat(2.647894483e-8f);
    UNROLLED for (int term = 0; term < 6; term++) series = multiply_add(series, square, splat(terms[term]));
    return x * multiply_add(series, held, splat(0.5f));
}

INLINE Floats activate(Activation activation, Floats x) {
    const float factor = -2 * 0.79788456f * LOG2_E;
    switch (activation) {
    case GELU: return exact_gelu(x);
    case ROUGH_GELU: return rough_gelu(x);
    case GELU_TANH: return logistic_gate(x, x * multiply_add(x * x, splat(0.044715f * factor), splat(factor)));
    case RELU: return maximum(splat(0), x);
    case RELU2: return maximum(splat(0), x) * maximum(splat(0), x);
    case SILU: return logistic_gate(x, x * -LOG2_E);
    default: return x;
    }
}
