// Tree attention, forward and backward, which reads keys and values where they lie.
//
// Each row is a query with its root path: the nodes whose keys it sees, by depth. The work is FlashAttention's.
// A *tile* of neighbouring rows, with the heads that share a key, lies across the lanes of vectors. It goes down
// its paths a *block* of depths at a time. A *run* is those of its rows whose paths agree within a block, so a
// prefix that they share is read once.

#include "kernels.h"

enum {
    BLOCK = 64,
    TILE_LANES = 96,
};

typedef struct {
    Size first_row, end_row, kv_head;
    Size deepest;  // of its rows
    Size group;   // the heads that share a key, which are neighbouring lanes
    Size lanes;   // in use
    Size stride;  // the lanes that there is room for
} Tile;

typedef struct {
    Size start;  // the depth at which its block begins
    Size first_row, end_row;
    const int32_t *nodes;
    Size keys;
    Size first_lane, end_lane;  // of its rows
    Size offset, vectors;       // the whole vectors that cover those lanes
    bool is_unmasked;           // whether every lane of those sees every key
} Run;

// A head's numbers, in whole vectors.
static Size width_of(const Attention *p) { return round_up(p->head_dim, LANES); }

static Size lanes_for(const Attention *p, Size tile_rows) {
    return round_up(tile_rows * (p->heads / p->kv_heads), LANES);
}

static Tile tile_at(const Attention *p, Size index, Size tile_rows, Size kv_head) {
    Tile tile = {.first_row = index * tile_rows, .kv_head = kv_head, .group = p->heads / p->kv_heads};
    tile.end_row = MIN(p->rows, tile.first_row + tile_rows);
    tile.lanes = (tile.end_row - tile.first_row) * tile.group;
    tile.stride = lanes_for(p, tile_rows);
    for (Size row = tile.first_row; row < tile.end_row; row++) tile.deepest = MAX(tile.deepest, p->depths[row]);
    return tile;
}

// A lane's place in a tensor of [rows, heads].
static Size head_at(const Attention *p, Tile tile, Size lane) {
    return (tile.first_row + lane / tile.group) * p->heads + tile.kv_head * tile.group + lane % tile.group;
}

static bool sees_block(const Attention *p, Size row, Size start) {
    return start <= p->depths[row] && p->depths[row] - p->window < start + BLOCK - 1;
}

// Returns the tile's next run, in this block or a deeper one, or else one without keys. Start with all zeros.
static Run run_after(const Attention *p, Tile tile, Run run) {
    Size row = MAX(run.end_row, tile.first_row);
    while (row == tile.end_row || !sees_block(p, row, run.start)) {
        if (row < tile.end_row) {
            row++;
            continue;
        }
        run.start += BLOCK;
        if (run.start > tile.deepest) return (Run){0};
        row = tile.first_row;
    }

    run.first_row = row;
    run.keys = 0;
    run.is_unmasked = true;
    for (; row < tile.end_row && sees_block(p, row, run.start); row++) {
        const int32_t *nodes = p->paths[row] + run.start;
        Size keys = MIN(BLOCK, p->depths[row] - run.start + 1);
        // In a tree, two paths that agree in one node agree in all before it.
        Size common = MIN(keys, run.keys);
        if (common && nodes[common - 1] != run.nodes[common - 1]) break;
        if (keys > run.keys) {
            run.nodes = nodes;
            run.keys = keys;
        }
        run.is_unmasked &= keys == BLOCK && p->depths[row] - p->window < run.start;
    }
    run.end_row = row;
    run.first_lane = (run.first_row - tile.first_row) * tile.group;
    run.end_lane = (run.end_row - tile.first_row) * tile.group;
    run.offset = run.first_lane / LANES * LANES;
    run.vectors = divide_up(run.end_lane - run.offset, LANES);
    run.is_unmasked &= run.first_lane % LANES == 0 && run.end_lane % LANES == 0;
    return run;
}

// Sets a score of [keys, lanes] to minus infinity wherever its lane does not see its key, or is outside the run.
static void mask_scores(const Attention *p, Tile tile, const Run *run, float *scores) {
    if (run->is_unmasked) return;
    for (Size at = run->offset; at < run->end_lane; at += LANES) {
        Mask from = {0};
        Mask to = {0};
        for (Size lane = MAX(at, run->first_lane); lane < MIN(at + LANES, run->end_lane); lane++) {
            to[lane - at] = p->depths[tile.first_row + (int)lane / (int)tile.group] - run->start + 1;
            from[lane - at] = MAX(0, to[lane - at] - p->window);
        }
        for (int32_t key = 0; key < run->keys; key++) {
            Vector *score = (Vector *)(scores + key * tile.stride + at);
            *score = choose((from <= key) & (to > key), *score, broadcast(-INFINITY));
        }
    }
}

// The run's rows of a tensor of [nodes, kv_heads, head_dim].
static Upcoming rows_of(const Attention *p, Tile tile, const Run *run, const float *tensor) {
    return (Upcoming){tensor + tile.kv_head * p->head_stride, p->node_stride, p->head_dim, run->nodes, run->keys};
}

// Copies a row, times a factor, and fills it with zeros up to a whole vector.
INLINE void copy_row(float *to, const float *row, Size head_dim, float factor) {
    for (Size at = 0; at < head_dim; at += LANES) *(Vector *)(to + at) = load(row + at, head_dim - at) * factor;
}

// Returns the run's keys or values as [keys, width]: where they lie if they can be read there, or else in `copy`.
static const float *block_of(const Attention *p, Tile tile, const Run *run, const float *from, float *copy) {
    Size width = width_of(p);
    from += tile.kv_head * p->head_stride;
    bool lie_together = p->node_stride == width && p->head_dim == width;
    for (Size key = 0; key < run->keys; key++) lie_together &= run->nodes[key] == run->nodes[0] + key;
    if (lie_together) return from + run->nodes[0] * width;

    for (Size key = 0; key < run->keys; key++)
        copy_row(copy + key * width, from + run->nodes[key] * p->node_stride, p->head_dim, 1);
    return copy;
}

// Copies the tile's part of [rows, heads, head_dim], times a factor, into [lanes, width].
static void gather_tile(const Attention *p, Tile tile, const float *from, float factor, float *to) {
    Size width = width_of(p);
    for (Size lane = 0; lane < tile.lanes; lane++)
        copy_row(to + lane * width, from + head_at(p, tile, lane) * p->head_dim, p->head_dim, factor);
    memset(to + tile.lanes * width, 0, (tile.stride - tile.lanes) * width * sizeof(float));
}

// by_key[key][lane] = the sum over d of block[key][d] * across[d][lane]
static void multiply_over_width(const Attention *p, Tile tile, const Run *run, float *by_key, const float *block,
                                const float *across, Upcoming upcoming) {
    Product product = {
        .c = by_key + run->offset,
        .c_stride = tile.stride,
        .a = block,
        .a_stride = width_of(p),
        .a_step = 1,
        .b = across + run->offset,
        .b_stride = tile.stride,
        .depth = p->head_dim,
        .upcoming = upcoming,
    };
    multiply(product, run->keys, run->vectors);
}

// by_lane[lane][d] += the sum over keys of by_key[key][lane] * block[key][d]
static void add_over_keys(const Attention *p, Tile tile, const Run *run, float *by_lane, const float *block,
                          const float *by_key, Upcoming upcoming) {
    Size width = width_of(p);
    Product product = {
        .c = by_lane + run->first_lane * width,
        .c_stride = width,
        .a = by_key + run->first_lane,
        .a_stride = 1,
        .a_step = tile.stride,
        .b = block,
        .b_stride = width,
        .depth = run->keys,
        .adds = true,
        .upcoming = upcoming,
    };
    multiply(product, run->end_lane - run->first_lane, width / LANES);
}

// gradient[node of key][d] += the sum over lanes of by_key[key][lane] * by_lane[lane][d]
static void add_over_lanes(const Attention *p, Tile tile, const Run *run, float *gradient, const float *by_key,
                           const float *by_lane, float *scratch) {
    Size width = width_of(p);
    Product product = {
        .c = scratch,
        .c_stride = width,
        .a = by_key + run->first_lane,
        .a_stride = tile.stride,
        .a_step = 1,
        .b = by_lane + run->first_lane * width,
        .b_stride = width,
        .depth = run->end_lane - run->first_lane,
        .upcoming = rows_of(p, tile, run, gradient),
    };
    multiply(product, run->keys, width / LANES);
    for (Size key = 0; key < run->keys; key++) {
        float *row = gradient + run->nodes[key] * p->node_stride + tile.kv_head * p->head_stride;
        for (Size at = 0; at < width; at += LANES) {
            Size left = p->head_dim - at;
            store(row + at, load(row + at, left) + *(Vector *)(scratch + key * width + at), left);
        }
    }
}

static Size scratch_floats(const Attention *p, Size tile_rows) {
    Size lanes = lanes_for(p, tile_rows);
    Size width = width_of(p);
    return 5 * lanes * width + 3 * BLOCK * width + 2 * BLOCK * lanes + 2 * lanes;
}

static void forward_tile(const Attention *p, Tile tile, float *output, float *log_sums, float *scratch) {
    Size width = width_of(p);
    Size stride = tile.stride;
    float *by_lane = take(&scratch, stride * width);
    float *queries = take(&scratch, width * stride);   // [head_dim, lanes]
    float *weighted = take(&scratch, stride * width);  // the sum of values so far, [lanes, width]
    float *key_copy = take(&scratch, BLOCK * width);
    float *value_copy = take(&scratch, BLOCK * width);
    float *scores = take(&scratch, BLOCK * stride);  // [keys, lanes]
    float *peaks = take(&scratch, stride);           // each lane's highest score so far
    float *sums = take(&scratch, stride);            // of exp(score - peak)

    gather_tile(p, tile, p->query, p->scale, by_lane);
    transpose(queries, stride, by_lane, width, stride, p->head_dim);
    memset(weighted, 0, width * stride * sizeof(float));
    for (Size lane = 0; lane < stride; lane++) {
        peaks[lane] = -1e30f;  // not infinite, so that subtracting it from itself gives 0
        sums[lane] = 0;
    }

    for (Run run = run_after(p, tile, (Run){0}), next; run.keys; run = next) {
        next = run_after(p, tile, run);
        const float *keys = block_of(p, tile, &run, p->keys, key_copy);
        const float *values = block_of(p, tile, &run, p->values, value_copy);
        multiply_over_width(p, tile, &run, scores, keys, queries, rows_of(p, tile, &next, p->keys));
        mask_scores(p, tile, &run, scores);

        // The online softmax. For a lane that sees none of these keys, it multiplies by 1 and adds 0.
        for (Size at = run.offset; at < run.end_lane; at += LANES) {
            Vector old_peak = *(Vector *)(peaks + at);
            Vector peak = old_peak;
            for (Size key = 0; key < run.keys; key++) peak = larger(*(Vector *)(scores + key * stride + at), peak);
            Vector rescale = exponential(old_peak - peak);
            Vector sum = *(Vector *)(sums + at) * rescale;
            for (Size key = 0; key < run.keys; key++) {
                Vector *score = (Vector *)(scores + key * stride + at);
                *score = exponential(*score - peak);
                sum += *score;
            }
            *(Vector *)(peaks + at) = peak;
            *(Vector *)(sums + at) = sum;
            for (Size lane = 0; lane < LANES; lane++) {
                float *row = weighted + (at + lane) * width;
                if (rescale[lane] != 1) copy_row(row, row, width, rescale[lane]);  // most blocks have no new peak
            }
        }

        add_over_keys(p, tile, &run, weighted, values, scores, rows_of(p, tile, &next, p->values));
    }

    for (Size lane = 0; lane < tile.lanes; lane++) {
        Size head = head_at(p, tile, lane);
        log_sums[head] = peaks[lane] + logf(sums[lane]);
        for (Size d = 0; d < p->head_dim; d++) output[head * p->head_dim + d] = weighted[lane * width + d] / sums[lane];
    }
}

static Size most_tile_rows(const Attention *p) { return MAX(1, TILE_LANES / (p->heads / p->kv_heads)); }

static Size operations(const Attention *p) {
    Size pairs = 0;
    for (Size row = 0; row < p->rows; row++) pairs += MIN(p->depths[row] + 1, p->window);
    return 4 * pairs * p->heads * p->head_dim;
}

typedef struct {
    const Attention *p;
    Size tile_rows;
    float *scratch;  // for each thread
} Tiling;

static Tiling tiling_with(const Attention *p, Size tile_rows, int threads) {
    return (Tiling){p, tile_rows, allocate(threads * scratch_floats(p, tile_rows))};
}

static float *scratch_of(Tiling tiling, int thread) {
    return tiling.scratch + thread * scratch_floats(tiling.p, tiling.tile_rows);
}

typedef struct {
    Tiling tiling;
    float *output, *log_sums;
} Forward;

// An item is a tile of one head of keys.
static void forward_tiles(const void *arguments, Size first, Size end, int thread) {
    const Forward *f = arguments;
    const Attention *p = f->tiling.p;
    Size tiles = divide_up(p->rows, f->tiling.tile_rows);
    for (Size item = first; item < end; item++) {
        Tile tile = tile_at(p, item % tiles, f->tiling.tile_rows, item / tiles);
        forward_tile(p, tile, f->output, f->log_sums, scratch_of(f->tiling, thread));
    }
}

// `output` is [rows, heads, head_dim]. `log_sums` is [rows, heads]: the log of each softmax's denominator.
int attention(const Attention *p, float *output, float *log_sums, int threads) {
    // With few rows, as in decoding, smaller tiles give every thread some work.
    Tiling tiling = tiling_with(p, MIN(most_tile_rows(p), divide_up(p->rows, threads)), threads);
    if (!tiling.scratch) return 1;
    Size items = divide_up(p->rows, tiling.tile_rows) * p->kv_heads;
    share(forward_tiles, &(Forward){tiling, output, log_sums}, items, operations(p) / items, threads);
    free(tiling.scratch);
    return 0;
}

typedef struct {
    const float *output, *log_sums, *output_gradient;
    float *query_gradient, *key_gradient, *value_gradient;
} Gradients;

static void backward_tile(const Attention *p, Tile tile, Gradients g, float *scratch) {
    Size width = width_of(p);
    Size stride = tile.stride;
    float *queries_by_lane = take(&scratch, stride * width);
    float *slopes_by_lane = take(&scratch, stride * width);  // the output's gradient
    float *query_gradient = take(&scratch, stride * width);
    float *queries = take(&scratch, width * stride);  // these two are [head_dim, lanes]
    float *slopes = take(&scratch, width * stride);
    float *key_copy = take(&scratch, BLOCK * width);
    float *value_copy = take(&scratch, BLOCK * width);
    float *block = take(&scratch, BLOCK * width);
    float *probabilities = take(&scratch, BLOCK * stride);  // these two are [keys, lanes]
    float *score_gradient = take(&scratch, BLOCK * stride);
    float *log_sums = take(&scratch, stride);
    float *means = take(&scratch, stride);  // of the probabilities' gradients, weighted by the probabilities

    gather_tile(p, tile, p->query, p->scale, queries_by_lane);
    gather_tile(p, tile, g.output_gradient, 1, slopes_by_lane);
    transpose(queries, stride, queries_by_lane, width, stride, p->head_dim);
    transpose(slopes, stride, slopes_by_lane, width, stride, p->head_dim);
    memset(query_gradient, 0, width * stride * sizeof(float));
    memset(log_sums, 0, stride * sizeof(float));
    memset(means, 0, stride * sizeof(float));
    for (Size lane = 0; lane < tile.lanes; lane++) {
        Size head = head_at(p, tile, lane);
        log_sums[lane] = g.log_sums[head];
        means[lane] = dot(g.output + head * p->head_dim, slopes_by_lane + lane * width, p->head_dim);
    }

    for (Run run = run_after(p, tile, (Run){0}), next; run.keys; run = next) {
        next = run_after(p, tile, run);
        const float *keys = block_of(p, tile, &run, p->keys, key_copy);
        const float *values = block_of(p, tile, &run, p->values, value_copy);
        multiply_over_width(p, tile, &run, probabilities, keys, queries, rows_of(p, tile, &next, p->keys));
        multiply_over_width(p, tile, &run, score_gradient, values, slopes, rows_of(p, tile, &next, p->values));
        mask_scores(p, tile, &run, probabilities);

        for (Size at = run.offset; at < run.end_lane; at += LANES) {
            Vector log_sum = *(Vector *)(log_sums + at);
            Vector mean = *(Vector *)(means + at);
            for (Size key = 0; key < run.keys; key++) {
                Vector *probability = (Vector *)(probabilities + key * stride + at);
                Vector *gradient = (Vector *)(score_gradient + key * stride + at);
                *probability = exponential(*probability - log_sum);
                *gradient = *probability * (*gradient - mean);
            }
        }

        add_over_keys(p, tile, &run, query_gradient, keys, score_gradient, (Upcoming){0});
        add_over_lanes(p, tile, &run, g.key_gradient, score_gradient, queries_by_lane, block);
        add_over_lanes(p, tile, &run, g.value_gradient, probabilities, slopes_by_lane, block);
    }

    for (Size lane = 0; lane < tile.lanes; lane++) {
        float *row = g.query_gradient + head_at(p, tile, lane) * p->head_dim;
        for (Size d = 0; d < p->head_dim; d++) row[d] = query_gradient[lane * width + d] * (float)p->scale;
    }
}

typedef struct {
    Tiling tiling;
    Gradients gradients;
    Size parts, nodes;
} Backward;

// An item is one part's tiles of one head of keys.
static void backward_parts(const void *arguments, Size first, Size end, int thread) {
    const Backward *b = arguments;
    const Attention *p = b->tiling.p;
    for (Size item = first; item < end; item++) {
        Size part = item % b->parts;
        Size copy = part * b->nodes * p->kv_heads * p->head_dim;
        Gradients g = b->gradients;
        g.key_gradient += copy;
        g.value_gradient += copy;
        for (Size index = part; index * b->tiling.tile_rows < p->rows; index += b->parts)
            backward_tile(p, tile_at(p, index, b->tiling.tile_rows, item / b->parts), g, scratch_of(b->tiling, thread));
    }
}

// Many tiles add to one key's gradient. So the tiles are dealt into parts, each of which adds to its own copy in
// a fixed order. For each part, the gradients of keys and values lie as these do, and start at zero.
int attention_backward(const Attention *p, const float *output, const float *log_sums, const float *output_gradient,
                       float *query_gradient, float *key_gradient, float *value_gradient, Size parts, Size nodes,
                       int threads) {
    Tiling tiling = tiling_with(p, MIN(most_tile_rows(p), p->rows), threads);
    if (!tiling.scratch) return 1;
    Gradients gradients = {output, log_sums, output_gradient, query_gradient, key_gradient, value_gradient};
    Size items = parts * p->kv_heads;
    share(backward_parts, &(Backward){tiling, gradients, parts, nodes}, items, operations(p) / items, threads);
    free(tiling.scratch);
    return 0;
}
