// What works on one token at a time, each in a single pass over memory: RMS norm, the rotary
// embedding, the SiLU gate and softmax.

#include "kernels.h"

#define EACH_VECTOR(at, width) for (Size at = 0; at < (width); at += LANES)

typedef struct {
    float *y, *x_gradient, *weight_gradient;
    const float *x, *weight, *y_gradient;
    float epsilon;
    Size rows, width, parts;
} Norm;

static float inverse_rms(const float *x, Size width, float epsilon) {
    return 1 / sqrtf(dot(x, x, width) / width + epsilon);
}

static void normalise_rows(const void *arguments, Size first, Size end, int thread) {
    const Norm p = *(const Norm *)arguments;
    for (Size row = first; row < end; row++) {
        const float *input = p.x + row * p.width;
        float scale = inverse_rms(input, p.width, p.epsilon);
        EACH_VECTOR(at, p.width) {
            Size left = p.width - at;
            store(p.y + row * p.width + at, load(input + at, left) * scale * load(p.weight + at, left), left);
        }
    }
}

int rms_norm(float *y, const float *x, const float *weight, double epsilon, Size rows, Size width, int threads) {
    Norm p = {.y = y, .x = x, .weight = weight, .epsilon = epsilon, .width = width};
    share(normalise_rows, &p, rows, ELEMENT_COST * width, threads);
    return 0;
}

static void norm_row_backward(const Norm p, Size row, float *weight_gradient) {
    const float *input = p.x + row * p.width;
    const float *slope = p.y_gradient + row * p.width;
    float scale = inverse_rms(input, p.width, p.epsilon);

    // The norm takes out the part of the gradient that lies along its input.
    Vector along = broadcast(0);
    EACH_VECTOR(at, p.width) {
        Size left = p.width - at;
        Vector product = load(slope + at, left) * load(input + at, left) * scale;
        store(weight_gradient + at, load(weight_gradient + at, left) + product, left);
        along = multiply_add(product, load(p.weight + at, left), along);
    }
    float projection = sum_of_lanes(along) * scale / p.width;
    EACH_VECTOR(at, p.width) {
        Size left = p.width - at;
        Vector weighted = load(slope + at, left) * load(p.weight + at, left);
        store(p.x_gradient + row * p.width + at, (weighted - load(input + at, left) * projection) * scale, left);
    }
}

static void norm_parts_backward(const void *arguments, Size first, Size end, int thread) {
    const Norm p = *(const Norm *)arguments;
    for (Size part = first; part < end; part++)
        for (Size row = part * p.rows / p.parts; row < (part + 1) * p.rows / p.parts; row++)
            norm_row_backward(p, row, p.weight_gradient + part * p.width);
}

// The rows are cut into parts, and each adds to its own row of `weight_gradient`, which starts at zero.
int rms_norm_backward(float *x_gradient, float *weight_gradient, const float *y_gradient, const float *x,
                      const float *weight, double epsilon, Size rows, Size width, Size parts, int threads) {
    Norm p = {NULL, x_gradient, weight_gradient, x, weight, y_gradient, epsilon, rows, width, parts};
    share(norm_parts_backward, &p, parts, ELEMENT_COST * rows * width / parts, threads);
    return 0;
}

typedef struct {
    float *y;
    const float *x, *cos, *sin;
    Size heads, head_dim;
} Rotation;

static void rotate_heads(const void *arguments, Size first_head, Size end, int thread) {
    const Rotation p = *(const Rotation *)arguments;
    Size half = p.head_dim / 2;
    for (Size head = first_head; head < end; head++) {
        EACH_VECTOR(column, half) {
            Size left = half - column;
            Size at = head * p.head_dim + column;
            Size angle = head / p.heads * p.head_dim + column;
            Vector first = load(p.x + at, left);
            Vector second = load(p.x + at + half, left);
            store(p.y + at, first * load(p.cos + angle, left) - second * load(p.sin + angle, left), left);
            angle += half;
            store(p.y + at + half, second * load(p.cos + angle, left) + first * load(p.sin + angle, left), left);
        }
    }
}

// `y` and `x` are [rows, heads, head_dim], and may be the same. `cos` and `sin` are [rows, head_dim].
int rotate(float *y, const float *x, const float *cos, const float *sin, Size rows, Size heads, Size head_dim,
           int threads) {
    share(rotate_heads, &(Rotation){y, x, cos, sin, heads, head_dim}, rows * heads, ELEMENT_COST * head_dim, threads);
    return 0;
}

typedef struct {
    float *y, *gate_gradient, *up_gradient;
    const float *gate, *up, *y_gradient;
    Size width;
} Gate;

INLINE Vector sigmoid(Vector x) {
    Vector bounded = choose(x < broadcast(-60), broadcast(-60), x);
    return 1 / (1 + exponential(-bounded));
}

static void gate_rows(const void *arguments, Size first, Size end, int thread) {
    const Gate p = *(const Gate *)arguments;
    for (Size at = first * p.width; at < end * p.width; at += LANES) {
        Size left = end * p.width - at;
        Vector x = load(p.gate + at, left);
        store(p.y + at, x * sigmoid(x) * load(p.up + at, left), left);
    }
}

// y = silu(gate) * up
int silu_gate(float *y, const float *gate, const float *up, Size rows, Size width, int threads) {
    share(gate_rows, &(Gate){.y = y, .gate = gate, .up = up, .width = width}, rows, ELEMENT_COST * width, threads);
    return 0;
}

static void gate_rows_backward(const void *arguments, Size first, Size end, int thread) {
    const Gate p = *(const Gate *)arguments;
    for (Size at = first * p.width; at < end * p.width; at += LANES) {
        Size left = end * p.width - at;
        Vector x = load(p.gate + at, left);
        Vector open = sigmoid(x);
        Vector slope = load(p.y_gradient + at, left) * open;
        store(p.up_gradient + at, slope * x, left);
        store(p.gate_gradient + at, slope * load(p.up + at, left) * (1 + x * (1 - open)), left);
    }
}

int silu_gate_backward(float *gate_gradient, float *up_gradient, const float *y_gradient, const float *gate,
                       const float *up, Size rows, Size width, int threads) {
    Gate p = {NULL, gate_gradient, up_gradient, gate, up, y_gradient, width};
    share(gate_rows_backward, &p, rows, ELEMENT_COST * width, threads);
    return 0;
}

typedef struct {
    float *summary;
    const float *logits;
    Size width;
} Softmax;

static void summarise_row(float *summary, const float *x, Size width) {
    Mask lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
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
    summary[0] = peak + log(mass);
    summary[1] = log(mass) - moment / mass;
}

static void summarise_rows(const void *arguments, Size first, Size end, int thread) {
    const Softmax *p = arguments;
    for (Size row = first; row < end; row++) summarise_row(p->summary + 2 * row, p->logits + row * p->width, p->width);
}

// For each row of logits, `summary` gets the log of the softmax's denominator, and the entropy: [rows, 2].
int softmax_summary(float *summary, const float *logits, Size rows, Size width, int threads) {
    share(summarise_rows, &(Softmax){summary, logits, width}, rows, ELEMENT_COST * width, threads);
    return 0;
}
