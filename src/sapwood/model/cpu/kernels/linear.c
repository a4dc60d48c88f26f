// A linear layer that reads its weights where they lie, once, however few the tokens are.
//
// The tokens are transposed into the lanes of vectors, and each weight is broadcast to all of them.

#include "kernels.h"

enum {
    PANEL = 2 * LANES,     // tokens that are transposed together
    CHUNK = 48,            // outputs that a thread takes at a time
    BLOCK_FLOATS = 65536,  // of transposed tokens, which should stay in a core's second-level cache
};

// y = x @ weight.T, where x is [tokens, inputs] and weight is [outputs, inputs]. Fails if memory runs out.
int linear(float *y, const float *x, const float *weight, Size tokens, Size inputs, Size outputs, int threads) {
    Size most_panels = MAX(2, BLOCK_FLOATS / (inputs * PANEL));
    Size blocks = divide_up(tokens, most_panels * PANEL);
    Size block_tokens = round_up(divide_up(tokens, blocks), PANEL);
    Size chunks = divide_up(outputs, CHUNK);
    blocks = divide_up(tokens, block_tokens);

    threads = threads_for(MAX(tokens, LANES) * inputs * outputs, threads);
    float *scratch = allocate(threads * block_tokens * inputs);
    if (!scratch) return 1;

#pragma omp parallel num_threads(threads)
    {
        float *panels = scratch + omp_get_thread_num() * block_tokens * inputs;  // [panels, inputs, PANEL]
        float sums[CHUNK * PANEL] __attribute__((aligned(64)));
        Size transposed_block = -1;

        // Work is handed out as threads come free, so one that shares its core holds no other up.
#pragma omp for schedule(guided) nowait
        for (Size item = 0; item < blocks * chunks; item++) {
            Size block = item / chunks;
            Size first_token = block * block_tokens;
            Size block_size = MIN(block_tokens, tokens - first_token);
            if (block != transposed_block) {
                for (Size at = 0; at < block_size; at += PANEL) {
                    Size count = MIN(PANEL, block_size - at);
                    if (count < PANEL) memset(panels + at * inputs, 0, PANEL * inputs * sizeof(float));
                    transpose(panels + at * inputs, PANEL, x + (first_token + at) * inputs, inputs, count, inputs);
                }
                transposed_block = block;
            }

            Size first_output = item % chunks * CHUNK;
            Size chunk_size = MIN(CHUNK, outputs - first_output);
            for (Size at = 0; at < block_size; at += PANEL) {
                Size count = MIN(PANEL, block_size - at);
                Product product = {
                    .c = sums,
                    .c_stride = PANEL,
                    .a = weight + first_output * inputs,
                    .a_stride = inputs,
                    .a_step = 1,
                    .b = panels + at * inputs,
                    .b_stride = PANEL,
                    .depth = inputs,
                    .streams_a = true,
                };
                multiply(product, chunk_size, divide_up(count, LANES));
                transpose(y + (first_token + at) * outputs + first_output, outputs, sums, PANEL, chunk_size, count);
            }
        }
    }
    free(scratch);
    return 0;
}
