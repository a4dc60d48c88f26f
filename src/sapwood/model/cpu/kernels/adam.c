// AdamW with both moments in bfloat16, and the sums for the norm by which its gradient is clipped.
//
// A second moment changes by a thousandth at a step, which rounding to the nearest would always undo. So a moment
// is rounded up or down at random, with the odds that make it right on average. The weight's own update is
// computed before that rounding.

#include "kernels.h"

enum { STRETCH = 1 << 10 };  // the numbers of one item, in whole vectors

typedef struct {
    double lr, beta1, beta2, epsilon, weight_decay;
    double gradient_scale;
    Size step;  // counted from 1
    Size seed;  // with the step, it fixes the rounding, so a run repeats
} Adam;

// MurmurHash3's finaliser.
INLINE Bits hashed(Bits x) {
    x = (x ^ (x >> 16)) * 0x85ebca6b;
    x = (x ^ (x >> 13)) * 0xc2b2ae35;
    return x ^ (x >> 16);
}

INLINE Vector averaged(Vector old, Vector latest, double beta) {
    return (float)beta * old + (float)(1 - beta) * latest;
}

INLINE Vector load_bfloat16(const uint16_t *from, Size left) {
    return (Vector)(__builtin_convertvector(load_halves(from, left), Bits) << 16);
}

// Adding 16 random bits carries into those that are kept, as often as the rest is large.
INLINE void store_bfloat16(uint16_t *to, Vector numbers, Bits noise, Size left) {
    store_halves(to, __builtin_convertvector(((Bits)numbers + noise) >> 16, Halves), left);
}

typedef struct {
    float *weights;
    uint16_t *means, *squares;
    const float *gradients;
    Size count;
    const Adam *adam;
} Step;

static void step_stretches(const void *arguments, Size first, Size end, int thread) {
    const Step s = *(const Step *)arguments;
    const Adam p = *s.adam;
    float decay = 1 - p.lr * p.weight_decay;
    float step_size = p.lr / (1 - pow(p.beta1, p.step));
    float correction = 1 / sqrt(1 - pow(p.beta2, p.step));
    Bits counters = hashed(hashed((uint32_t)p.step - (Bits){0}) + (uint32_t)p.seed);
    for (int lane = 0; lane < LANES; lane++) counters[lane] += lane;

    for (Size at = first * STRETCH; at < MIN(s.count, end * STRETCH); at += LANES) {
        Size left = s.count - at;
        Vector gradient = load(s.gradients + at, left) * (float)p.gradient_scale;
        Vector mean = averaged(load_bfloat16(s.means + at, left), gradient, p.beta1);
        Vector square = averaged(load_bfloat16(s.squares + at, left), gradient * gradient, p.beta2);
        Vector update = step_size * mean / (square_root(square) * correction + (float)p.epsilon);
        store(s.weights + at, decay * load(s.weights + at, left) - update, left);

        Bits noise = hashed(counters + (uint32_t)at);
        store_bfloat16(s.means + at, mean, noise & 0xffff, left);
        store_bfloat16(s.squares + at, square, noise >> 16, left);
    }
}

int adam(float *weights, uint16_t *means, uint16_t *squares, const float *gradients, const Adam *p, Size count,
         int threads) {
    Step step = {weights, means, squares, gradients, count, p};
    share(step_stretches, &step, divide_up(count, STRETCH), ELEMENT_COST * STRETCH, threads);
    return 0;
}

typedef struct {
    float *sums;
    const float *numbers;
    Size count, length;
} Squares;

static void square_stretches(const void *arguments, Size first, Size end, int thread) {
    const Squares *p = arguments;
    for (Size index = first; index < end; index++) {
        const float *stretch = p->numbers + index * p->length;
        p->sums[index] = dot(stretch, stretch, MIN(p->length, p->count - index * p->length));
    }
}

// `sums` gets a sum for each stretch of `length` numbers, so that it does not depend on the threads.
int sums_of_squares(float *sums, const float *numbers, Size count, Size length, int threads) {
    Squares squares = {sums, numbers, count, length};
    share(square_stretches, &squares, divide_up(count, length), ELEMENT_COST * length, threads);
    return 0;
}
