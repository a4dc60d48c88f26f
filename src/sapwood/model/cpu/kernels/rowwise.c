// What works on one token at a time, each in a single pass over memory: RMS norm, the rotary
// embedding, the SiLU gate and softmax.

#include "kernels.h"

#define EACH_VECTOR(at, width) for (Size at = 0; at < (width); at += LANES)

static float inverse_rms(const float *x, Size width, float epsilon) {
    return 1 / sqrtf(dot(x, x, width) / width + epsilon);
}

int rms_norm(float *y, const float *x, const float *weight, double epsilon, Size rows, Size width, int threads) {
#pragma omp parallel for schedule(guided) num_threads(threads_for(ELEMENT_COST * rows * width, threads))
    for (Size row = 0; row < rows; row++) {
        const float *input = x + row * width;
        float scale = inverse_rms(input, width, epsilon);
        EACH_VECTOR(at, width) {
            Size left = width - at;
            store(y + row * width + at, load(input + at, left) * scale * load(weight + at, left), left);
        }
    }
    return 0;
}

// The rows are cut into parts, and each adds to its own row of `weight_gradient`, which starts at zero.
int rms_norm_backward(float *x_gradient, float *weight_gradient, const float *y_gradient, const float *x,
                      const float *weight, double epsilon, Size rows, Size width, Size parts, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads_for(ELEMENT_COST * rows * width, threads))
    for (Size part = 0; part < parts; part++) {
        float *part_gradient = weight_gradient + part * width;
        for (Size row = part * rows / parts; row < (part + 1) * rows / parts; row++) {
            const float *input = x + row * width;
            const float *slope = y_gradient + row * width;
            float scale = inverse_rms(input, width, epsilon);

            // The norm takes out the part of the gradient that lies along its input.
            Vector along = broadcast(0);
            EACH_VECTOR(at, width) {
                Size left = width - at;
                Vector product = load(slope + at, left) * load(input + at, left) * scale;
                store(part_gradient + at, load(part_gradient + at, left) + product, left);
                along = multiply_add(product, load(weight + at, left), along);
            }
            float projection = sum_of_lanes(along) * scale / width;
            EACH_VECTOR(at, width) {
                Size left = width - at;
                Vector weighted = load(slope + at, left) * load(weight + at, left);
                store(x_gradient + row * width + at, (weighted - load(input + at, left) * projection) * scale, left);
            }
        }
    }
    return 0;
}

// `y` and `x` are [rows, heads, head_dim], and may be the same. `cos` and `sin` are [rows, head_dim].
int rotate(float *y, const float *x, const float *cos, const float *sin, Size rows, Size heads, Size head_dim,
           int threads) {
    Size half = head_dim / 2;
#pragma omp parallel for schedule(guided) num_threads(threads_for(ELEMENT_COST * rows * heads * head_dim, threads))
    for (Size head = 0; head < rows * heads; head++) {
        EACH_VECTOR(column, half) {
            Size left = half - column;
            Size at = head * head_dim + column;
            Size angle = head / heads * head_dim + column;
            Vector first = load(x + at, left);
            Vector second = load(x + at + half, left);
            store(y + at, first * load(cos + angle, left) - second * load(sin + angle, left), left);
            angle += half;
            store(y + at + half, second * load(cos + angle, left) + first * load(sin + angle, left), left);
        }
    }
    return 0;
}

INLINE Vector sigmoid(Vector x) {
    Vector bounded = choose(x < broadcast(-60), broadcast(-60), x);
    return 1 / (1 + exponential(-bounded));
}

// y = silu(gate) * up
int silu_gate(float *y, const float *gate, const float *up, Size rows, Size width, int threads) {
#pragma omp parallel for schedule(guided) num_threads(threads_for(ELEMENT_COST * rows * width, threads))
    for (Size row = 0; row < rows; row++) {
        EACH_VECTOR(column, width) {
            Size at = row * width + column;
            Size left = width - column;
            Vector x = load(gate + at, left);
            store(y + at, x * sigmoid(x) * load(up + at, left), left);
        }
    }
    return 0;
}

int silu_gate_backward(float *gate_gradient, float *up_gradient, const float *y_gradient, const float *gate,
                       const float *up, Size rows, Size width, int threads) {
#pragma omp parallel for schedule(guided) num_threads(threads_for(ELEMENT_COST * rows * width, threads))
    for (Size row = 0; row < rows; row++) {
        EACH_VECTOR(column, width) {
            Size at = row * width + column;
            Size left = width - column;
            Vector x = load(gate + at, left);
            Vector open = sigmoid(x);
            Vector slope = load(y_gradient + at, left) * open;
            store(up_gradient + at, slope * x, left);
            store(gate_gradient + at, slope * load(up + at, left) * (1 + x * (1 - open)), left);
        }
    }
    return 0;
}

// For each row of logits, `summary` gets the log of the softmax's denominator, and the entropy: [rows, 2].
int softmax_summary(float *summary, const float *logits, Size rows, Size width, int threads) {
    Mask lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;

#pragma omp parallel for schedule(dynamic) num_threads(threads_for(ELEMENT_COST * rows * width, threads))
    for (Size row = 0; row < rows; row++) {
        const float *x = logits + row * width;
        Vector peaks = broadcast(-INFINITY);
        EACH_VECTOR(at, width) {
            Mask inside = lanes < (int32_t)(width - at);
            peaks = larger(choose(inside, load(x + at, width - at), peaks), peaks);
        }
        float peak = -INFINITY;
        for (int lane = 0; lane < LANES; lane++) peak = MAX(peak, peaks[lane]);

        // With z = logit - peak, these are the sums of exp(z) and of z * exp(z). They are long, so they are taken
        // in stretches, or the rare tokens would be lost to rounding beside a common one.
        double mass = 0;
        double moment = 0;
        for (Size start = 0; start < width; start += 32 * LANES) {
            Vector masses = broadcast(0);
            Vector moments = broadcast(0);
            for (Size at = start; at < MIN(width, start + 32 * LANES); at += LANES) {
                Vector z = load(x + at, width - at) - peak;
                Vector odds = choose(lanes < (int32_t)(width - at), exponential(z), broadcast(0));
                masses += odds;
                moments = multiply_add(odds, z, moments);
            }
            mass += sum_of_lanes(masses);
            moment += sum_of_lanes(moments);
        }
        summary[2 * row] = peak + log(mass);
        summary[2 * row + 1] = log(mass) - moment / mass;
    }
    return 0;
}
