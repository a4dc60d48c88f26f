// Fetches the rows that the sampler has left for the learner, from among other outputs of the same tokens.

#include "kernels.h"

typedef struct {
    float *y;
    const char *table;
    const int32_t *rows;
    Size stride;  // in bytes
    Size width;
    bool is_float16;
} Gather;

static void gather_rows(const void *arguments, Size first, Size end, int thread) {
    const Gather p = *(const Gather *)arguments;
    Size bytes = p.width * (p.is_float16 ? sizeof(uint16_t) : sizeof(float));
    for (Size index = first; index < end; index++) {
        // The rows lie far apart, so the processor cannot guess the next.
        const char *next = p.table + p.rows[MIN(index + 2, end - 1)] * p.stride;
        for (Size at = 0; at < bytes; at += CACHE_LINE * sizeof(float)) __builtin_prefetch(next + at, 0, 2);

        const void *row = p.table + p.rows[index] * p.stride;
        float *y = p.y + index * p.width;
        if (!p.is_float16) {
            memcpy(y, row, bytes);
            continue;
        }
        for (Size at = 0; at < p.width; at += LANES)
            store(y + at, from_float16(load_halves((const uint16_t *)row + at, p.width - at)), p.width - at);
    }
}

// y[index] = table[rows[index]], in float32.
int gather(float *y, const char *table, const int32_t *rows, Size count, Size stride, Size width, Size is_float16,
           int threads) {
    share(gather_rows, &(Gather){y, table, rows, stride, width, is_float16}, count, ELEMENT_COST * width, threads);
    return 0;
}
