// Vectors of the processor's own width, and the one matrix product that all kernels are built on.
//
// Every kernel is batch-invariant: a token's result is the same to the last bit, whatever other tokens are in
// the pass and however many threads there are. That is because a token keeps to one lane of a vector or to one
// row, and each of its sums runs in one fixed order. The compiler must not fuse or reorder any arithmetic.

#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(EMULATED_LANES)  // so that tests can try the width of another processor
#define LANES EMULATED_LANES
#elif defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define multiply_add _mm512_fmadd_ps
#define larger _mm512_max_ps
#define square_root _mm512_sqrt_ps
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define LANES 8
#define multiply_add _mm256_fmadd_ps
#define larger _mm256_max_ps
#define square_root _mm256_sqrt_ps
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define multiply_add(a, b, c) vfmaq_f32(c, a, b)
#define larger vmaxq_f32
#define square_root vsqrtq_f32
#else
#error "the kernels need AVX2, AVX-512 or NEON"
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef EMULATED_LANES
static Vector multiply_add(Vector a, Vector b, Vector c) {
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

static Vector larger(Vector a, Vector b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = MAX(a[lane], b[lane]);
    return a;
}

static Vector square_root(Vector a) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = sqrtf(a[lane]);
    return a;
}
#endif

INLINE Size divide_up(Size size, Size unit) { return (size + unit - 1) / unit; }
INLINE Size round_up(Size size, Size unit) { return divide_up(size, unit) * unit; }

enum { CACHE_LINE = 16 };  // in floats

INLINE float *allocate(Size floats) { return aligned_alloc(64, round_up(MAX(floats, 1) * sizeof(float), 64)); }

// Hands out the next part of an allocation.
INLINE float *take(float **scratch, Size floats) {
    *scratch += floats;
    return *scratch - floats;
}

INLINE Vector broadcast(float value) { return value - (Vector){0}; }
INLINE Vector choose(Mask mask, Vector yes, Vector no) { return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no)); }

// Loads a vector from a row that has `left` more floats, with zeros past its end.
INLINE Vector load(const float *from, Size left) {
    if (left >= LANES) return *(const Vector *)from;
    Vector vector = {0};
    if (left > 0) memcpy(&vector, from, left * sizeof(float));
    return vector;
}

INLINE void store(float *to, Vector vector, Size left) {
    if (left >= LANES) *(Vector *)to = vector;
    else if (left > 0) memcpy(to, &vector, left * sizeof(float));
}

INLINE float sum_of_lanes(Vector vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

static inline float dot(const float *left, const float *right, Size width) {
    Vector sums = broadcast(0);
    for (Size at = 0; at < width; at += LANES)
        sums = multiply_add(load(left + at, width - at), load(right + at, width - at), sums);
    return sum_of_lanes(sums);
}

// exp(x) for x below 88. It is exactly 1 at 0, and 0 below -60, which keeps slow subnormal numbers out.
INLINE Vector exponential(Vector x) {
    // x = n * log(2) + r. Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
    const Vector rounder = broadcast(12582912.0f);
    Vector shifted = multiply_add(x, broadcast(1.44269504f), rounder);
    Vector n = shifted - rounder;
    Vector r = multiply_add(n, broadcast(-0.693359375f), x);
    r = multiply_add(n, broadcast(2.12194440e-4f), r);  // the rest of log(2)

    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    Vector series = broadcast(1.0f / 5040);
    for (int term = 0; term < 7; term++) series = multiply_add(series, r, broadcast(taylor[term]));
    Vector two_to_the_n = (Vector)(((Mask)shifted + 127) << 23);
    return choose(x < broadcast(-60), broadcast(0), series * two_to_the_n);
}

// to[column][row] = from[row][column]
static inline void transpose(float *to, Size to_stride, const float *from, Size from_stride, Size rows, Size columns) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    Size row = 0;
    for (; row + 4 <= rows; row += 4) {
        Size column = 0;
        for (; column + 4 <= columns; column += 4) {
            const float *in = from + row * from_stride + column;
            Four a = *(const Four *)in;
            Four b = *(const Four *)(in + from_stride);
            Four c = *(const Four *)(in + 2 * from_stride);
            Four d = *(const Four *)(in + 3 * from_stride);
            Four ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
            Four ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
            Four cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
            Four cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
            float *out = to + column * to_stride + row;
            *(Four *)out = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
            *(Four *)(out + to_stride) = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
            *(Four *)(out + 2 * to_stride) = __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
            *(Four *)(out + 3 * to_stride) = __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
        }
        for (; column < columns; column++)
            for (Size at = row; at < row + 4; at++) to[column * to_stride + at] = from[at * from_stride + column];
    }
    for (; row < rows; row++)
        for (Size column = 0; column < columns; column++)
            to[column * to_stride + row] = from[row * from_stride + column];
}

// Rows of a table that will be needed next, and whose places follow no pattern that the processor could guess.
typedef struct {
    const float *table;
    Size stride, width;
    const int32_t *rows;
    Size count;
} Upcoming;

INLINE void fetch_some(Upcoming *upcoming, Size count) {
    for (; count && upcoming->count; count--, upcoming->count--) {
        const float *row = upcoming->table + *upcoming->rows++ * upcoming->stride;
        for (Size at = 0; at < upcoming->width; at += CACHE_LINE) __builtin_prefetch(row + at, 0, 2);
    }
}

// c[row][lane] = sum over k of a[row][k] * b[k][lane], in the order of k. `a` may lie either way round.
typedef struct {
    float *c;
    Size c_stride;
    const float *a;
    Size a_stride;  // from row to row
    Size a_step;    // from k to k
    const float *b;
    Size b_stride;
    Size depth;      // how many k there are
    bool adds;       // whether the sums start from `c`, and not from zero
    bool streams_a;  // whether `a` comes from main memory, so that its next rows should be fetched ahead
    Upcoming upcoming;  // is fetched a little with each tile, so that memory works while the arithmetic runs
} Product;

// The sums of one tile stay in registers. `rows` and `vectors` are constants wherever this is inlined.
INLINE void multiply_tile(Product *p, Size first_row, Size first_vector, int rows, int vectors, Size fetched) {
    fetch_some(&p->upcoming, fetched);
    float *c = p->c + first_row * p->c_stride + first_vector * LANES;
    const float *a = p->a + first_row * p->a_stride;
    const float *b = p->b + first_vector * LANES;
    const float *ahead = a + rows * p->a_stride;

    Vector sums[8][2];
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++)
#pragma GCC unroll 2
        for (int v = 0; v < vectors; v++)
            sums[row][v] = p->adds ? *(Vector *)(c + row * p->c_stride + v * LANES) : broadcast(0);

    for (Size k = 0; k < p->depth; k++) {
        if (p->streams_a) __builtin_prefetch(ahead + k * rows, 0, 2);
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            Vector factor = broadcast(a[row * p->a_stride + k * p->a_step]);
#pragma GCC unroll 2
            for (int v = 0; v < vectors; v++)
                sums[row][v] = multiply_add(factor, *(const Vector *)(b + k * p->b_stride + v * LANES), sums[row][v]);
        }
    }

#pragma GCC unroll 8
    for (int row = 0; row < rows; row++)
#pragma GCC unroll 2
        for (int v = 0; v < vectors; v++) *(Vector *)(c + row * p->c_stride + v * LANES) = sums[row][v];
}

// Six rows of two vectors fill the sixteen registers of AVX2. A single vector needs eight rows to be as busy.
INLINE void multiply(Product p, Size rows, Size vectors) {
    Size fetched = divide_up(p.upcoming.count, divide_up(rows, 8) * divide_up(vectors, 2));
    Size v = 0;
    for (; v + 2 <= vectors; v += 2) {
        Size row = 0;
        for (; row + 6 <= rows; row += 6) multiply_tile(&p, row, v, 6, 2, fetched);
        for (; row + 4 <= rows; row += 4) multiply_tile(&p, row, v, 4, 2, fetched);
        for (; row + 3 <= rows; row += 3) multiply_tile(&p, row, v, 3, 2, fetched);
        for (; row < rows; row++) multiply_tile(&p, row, v, 1, 2, fetched);
    }
    if (v < vectors) {
        Size row = 0;
        for (; row + 8 <= rows; row += 8) multiply_tile(&p, row, v, 8, 1, fetched);
        for (; row < rows; row++) multiply_tile(&p, row, v, 1, 1, fetched);
    }
}
