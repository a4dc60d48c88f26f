// A linear layer that reads its weights where they lie, once, however few the tokens are.
//
// The tokens are transposed into the lanes of vectors, and each weight is broadcast to all of them.

#include "kernels.h"

enum {
    PANEL = 2 * LANES,     // tokens that are transposed together
    CHUNK = 48,            // outputs that a thread takes at a time
    BLOCK_FLOATS = 65536,  // of transposed tokens, which should stay in a core's second-level cache
};

typedef struct {
    float *y;
    const float *x, *weight;
    Size tokens, inputs, outputs;
    Size block_tokens, chunks;
    float *scratch;           // for each thread, a block of tokens as [panels, inputs, PANEL]
    Size *transposed_blocks;  // and which block that is
} Linear;

static void transpose_block(const Linear *p, float *panels, Size first_token, Size block_size) {
    for (Size at = 0; at < block_size; at += PANEL) {
        Size count = MIN(PANEL, block_size - at);
        if (count < PANEL) memset(panels + at * p->inputs, 0, PANEL * p->inputs * sizeof(float));
        transpose(panels + at * p->inputs, PANEL, p->x + (first_token + at) * p->inputs, p->inputs, count, p->inputs);
    }
}

// An item is a chunk of outputs for a block of tokens.
static void multiply_chunks(const void *arguments, Size first, Size end, int thread) {
    const Linear *p = arguments;
    float *panels = p->scratch + thread * p->block_tokens * p->inputs;
    float sums[CHUNK * PANEL] __attribute__((aligned(64)));
    for (Size item = first; item < end; item++) {
        Size block = item / p->chunks;
        Size first_token = block * p->block_tokens;
        Size block_size = MIN(p->block_tokens, p->tokens - first_token);
        if (block != p->transposed_blocks[thread]) {
            transpose_block(p, panels, first_token, block_size);
            p->transposed_blocks[thread] = block;
        }

        Size first_output = item % p->chunks * CHUNK;
        Size chunk_size = MIN(CHUNK, p->outputs - first_output);
        for (Size at = 0; at < block_size; at += PANEL) {
            Size count = MIN(PANEL, block_size - at);
            Product product = {
                .c = sums,
                .c_stride = PANEL,
                .a = p->weight + first_output * p->inputs,
                .a_stride = p->inputs,
                .a_step = 1,
                .b = panels + at * p->inputs,
                .b_stride = PANEL,
                .depth = p->inputs,
                .streams_a = true,
            };
            multiply(product, chunk_size, divide_up(count, LANES));
            float *y = p->y + (first_token + at) * p->outputs + first_output;
            transpose(y, p->outputs, sums, PANEL, chunk_size, count);
        }
    }
}

// y = x @ weight.T, where x is [tokens, inputs] and weight is [outputs, inputs].
int linear(float *y, const float *x, const float *weight, Size tokens, Size inputs, Size outputs, int threads) {
    Size most_panels = MAX(2, BLOCK_FLOATS / (inputs * PANEL));
    Size block_tokens = round_up(divide_up(tokens, divide_up(tokens, most_panels * PANEL)), PANEL);
    Size blocks = divide_up(tokens, block_tokens);
    Size chunks = divide_up(outputs, CHUNK);

    float *scratch = allocate(threads * block_tokens * inputs);
    if (!scratch) return 1;
    Size transposed_blocks[threads];
    for (int thread = 0; thread < threads; thread++) transposed_blocks[thread] = -1;
    Linear p = {y, x, weight, tokens, inputs, outputs, block_tokens, chunks, scratch, transposed_blocks};
    share(multiply_chunks, &p, blocks * chunks, block_tokens * inputs * CHUNK, threads);
    free(scratch);
    return 0;
}
