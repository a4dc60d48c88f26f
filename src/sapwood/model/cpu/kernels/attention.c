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
    AHEAD = 12,       // keys, as their places in the cache follow no pattern that the processor could guess
    CACHE_LINE = 16,  // floats
};

typedef struct {
    Size first_row, end_row, kv_head;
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
} Run;

static Size lanes_for(const Attention *p, Size tile_rows) {
    return round_up(tile_rows * (p->heads / p->kv_heads), LANES);
}

static Tile tile_at(const Attention *p, Size index, Size tile_rows, Size kv_head) {
    Tile tile = {.first_row = index * tile_rows, .kv_head = kv_head, .group = p->heads / p->kv_heads};
    tile.end_row = MIN(p->rows, tile.first_row + tile_rows);
    tile.lanes = (tile.end_row - tile.first_row) * tile.group;
    tile.stride = lanes_for(p, tile_rows);
    return tile;
}

// A lane's place in a tensor of [rows, heads].
static Size head_at(const Attention *p, Tile tile, Size lane) {
    return (tile.first_row + lane / tile.group) * p->heads + tile.kv_head * tile.group + lane % tile.group;
}

static bool sees_block(const Attention *p, Size row, Size start) {
    return start <= p->depths[row] && p->depths[row] - p->window < start + BLOCK - 1;
}

// Moves `run` on to the tile's next run, in this block or a deeper one. Start with one that is all zeros.
static bool next_run(const Attention *p, Tile tile, Run *run) {
    Size deepest = 0;
    for (Size row = tile.first_row; row < tile.end_row; row++) deepest = MAX(deepest, p->depths[row]);

    Size row = MAX(run->end_row, tile.first_row);
    while (row == tile.end_row || !sees_block(p, row, run->start)) {
        if (row < tile.end_row) {
            row++;
            continue;
        }
        run->start += BLOCK;
        if (run->start > deepest) return false;
        row = tile.first_row;
    }

    run->first_row = row;
    run->keys = 0;
    for (; row < tile.end_row && sees_block(p, row, run->start); row++) {
        const int32_t *nodes = p->paths[row] + run->start;
        Size keys = MIN(BLOCK, p->depths[row] - run->start + 1);
        // In a tree, two paths that agree in one node agree in all before it.
        Size common = MIN(keys, run->keys);
        if (common && nodes[common - 1] != run->nodes[common - 1]) break;
        if (keys > run->keys) {
            run->nodes = nodes;
            run->keys = keys;
        }
    }
    run->end_row = row;
    run->first_lane = (run->first_row - tile.first_row) * tile.group;
    run->end_lane = (run->end_row - tile.first_row) * tile.group;
    run->offset = run->first_lane / LANES * LANES;
    run->vectors = divide_up(run->end_lane - run->offset, LANES);
    return true;
}

// The keys of the block that each lane of a vector sees: `from` up to `to`. Lanes outside the run see none.
typedef struct {
    Mask from, to;
} Visible;

static Visible visible_to(const Attention *p, Tile tile, const Run *run, Size offset) {
    Visible visible = {{0}, {0}};
    for (Size lane = MAX(offset, run->first_lane); lane < MIN(offset + LANES, run->end_lane); lane++) {
        Size to = p->depths[tile.first_row + (int)lane / (int)tile.group] - run->start + 1;
        visible.to[lane - offset] = to;
        visible.from[lane - offset] = MAX(0, to - p->window);
    }
    return visible;
}

INLINE Mask sees_key(Visible visible, int32_t key) { return (visible.from <= key) & (visible.to > key); }

// Copies the run's keys or values into [keys, head_dim].
static void gather_block(const Attention *p, Tile tile, const Run *run, const float *from, float *to) {
    Size width = p->head_dim;
    for (Size key = 0; key < run->keys; key++) {
        const float *row = from + (run->nodes[key] * p->kv_heads + tile.kv_head) * width;
        if (key + AHEAD < run->keys) {
            const float *later = from + (run->nodes[key + AHEAD] * p->kv_heads + tile.kv_head) * width;
            for (Size at = 0; at < width; at += CACHE_LINE) __builtin_prefetch(later + at);
        }
        memcpy(to + key * width, row, width * sizeof(float));
    }
}

// Copies the tile's part of [rows, heads, head_dim], times a factor, into [lanes, head_dim in whole vectors].
static void gather_tile(const Attention *p, Tile tile, const float *from, float factor, float *to) {
    Size width = round_up(p->head_dim, LANES);
    for (Size lane = 0; lane < tile.lanes; lane++) {
        const float *row = from + head_at(p, tile, lane) * p->head_dim;
        for (Size at = 0; at < width; at += LANES)
            *(Vector *)(to + lane * width + at) = load(row + at, p->head_dim - at) * factor;
    }
    memset(to + tile.lanes * width, 0, (tile.stride - tile.lanes) * width * sizeof(float));
}

// by_key[key][lane] = the sum over d of block[key][d] * across[d][lane]
static void multiply_over_width(const Attention *p, Tile tile, const Run *run, float *by_key, const float *block,
                                const float *across) {
    Product product = {
        .c = by_key + run->offset,
        .c_stride = tile.stride,
        .a = block,
        .a_stride = p->head_dim,
        .a_step = 1,
        .b = across + run->offset,
        .b_stride = tile.stride,
        .depth = p->head_dim,
    };
    multiply(product, run->keys, run->vectors);
}

// across[d][lane] += the sum over keys of block[key][d] * by_key[key][lane]
static void add_over_keys(const Attention *p, Tile tile, const Run *run, float *across, const float *block,
                          const float *by_key) {
    Product product = {
        .c = across + run->offset,
        .c_stride = tile.stride,
        .a = block,
        .a_stride = 1,
        .a_step = p->head_dim,
        .b = by_key + run->offset,
        .b_stride = tile.stride,
        .depth = run->keys,
        .adds = true,
    };
    multiply(product, p->head_dim, run->vectors);
}

// gradient[node of key][d] += the sum over lanes of by_key[key][lane] * by_lane[lane][d]
static void add_over_lanes(const Attention *p, Tile tile, const Run *run, float *gradient, const float *by_key,
                           const float *by_lane, float *scratch) {
    Size width = round_up(p->head_dim, LANES);
    Product product = {
        .c = scratch,
        .c_stride = width,
        .a = by_key + run->first_lane,
        .a_stride = tile.stride,
        .a_step = 1,
        .b = by_lane + run->first_lane * width,
        .b_stride = width,
        .depth = run->end_lane - run->first_lane,
    };
    multiply(product, run->keys, width / LANES);
    for (Size key = 0; key < run->keys; key++) {
        float *row = gradient + (run->nodes[key] * p->kv_heads + tile.kv_head) * p->head_dim;
        for (Size at = 0; at < width; at += LANES) {
            Size left = p->head_dim - at;
            store(row + at, load(row + at, left) + *(Vector *)(scratch + key * width + at), left);
        }
    }
}

static Size scratch_floats(const Attention *p, Size lanes) {
    Size width = round_up(p->head_dim, LANES);
    return 5 * lanes * width + 3 * BLOCK * width + 2 * BLOCK * lanes + 2 * lanes;
}

static void forward_tile(const Attention *p, Tile tile, float *output, float *log_sums, float *scratch) {
    Size width = round_up(p->head_dim, LANES);
    Size stride = tile.stride;
    float *by_lane = take(&scratch, stride * width);
    float *queries = take(&scratch, width * stride);   // [head_dim, lanes]
    float *weighted = take(&scratch, width * stride);  // the sum of values so far, [head_dim, lanes]
    float *keys = take(&scratch, BLOCK * width);
    float *values = take(&scratch, BLOCK * width);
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

    for (Run run = {0}; next_run(p, tile, &run);) {
        gather_block(p, tile, &run, p->keys, keys);
        gather_block(p, tile, &run, p->values, values);
        multiply_over_width(p, tile, &run, scores, keys, queries);

        // The online softmax. For a lane that sees none of these keys, it multiplies by 1 and adds 0.
        for (Size at = run.offset; at < run.end_lane; at += LANES) {
            Visible visible = visible_to(p, tile, &run, at);
            Vector old_peak = *(Vector *)(peaks + at);
            Vector peak = old_peak;
            for (Size key = 0; key < run.keys; key++) {
                Vector *score = (Vector *)(scores + key * stride + at);
                *score = choose(sees_key(visible, key), *score, broadcast(-INFINITY));
                peak = larger(*score, peak);
            }
            Vector rescale = exponential(old_peak - peak);
            Vector sum = *(Vector *)(sums + at) * rescale;
            for (Size key = 0; key < run.keys; key++) {
                Vector *score = (Vector *)(scores + key * stride + at);
                *score = exponential(*score - peak);
                sum += *score;
            }
            *(Vector *)(peaks + at) = peak;
            *(Vector *)(sums + at) = sum;
            for (Size d = 0; d < p->head_dim; d++) *(Vector *)(weighted + d * stride + at) *= rescale;
        }

        add_over_keys(p, tile, &run, weighted, values, scores);
    }

    transpose(by_lane, width, weighted, stride, p->head_dim, tile.lanes);
    for (Size lane = 0; lane < tile.lanes; lane++) {
        Size head = head_at(p, tile, lane);
        log_sums[head] = peaks[lane] + logf(sums[lane]);
        for (Size d = 0; d < p->head_dim; d++) output[head * p->head_dim + d] = by_lane[lane * width + d] / sums[lane];
    }
}

static Size most_tile_rows(const Attention *p) { return MAX(1, TILE_LANES / (p->heads / p->kv_heads)); }

static Size operations(const Attention *p) {
    Size pairs = 0;
    for (Size row = 0; row < p->rows; row++) pairs += MIN(p->depths[row] + 1, p->window);
    return 4 * pairs * p->heads * p->head_dim;
}

// `output` is [rows, heads, head_dim]. `log_sums` is [rows, heads]: the log of each softmax's denominator.
int attention(const Attention *p, float *output, float *log_sums, int threads) {
    threads = threads_for(operations(p), threads);
    // With few rows, as in decoding, smaller tiles give every thread some work.
    Size tile_rows = MIN(most_tile_rows(p), divide_up(p->rows, threads));
    Size tiles = divide_up(p->rows, tile_rows);
    Size floats = scratch_floats(p, lanes_for(p, tile_rows));
    float *scratch = allocate(threads * floats);
    if (!scratch) return 1;

#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Size item = 0; item < tiles * p->kv_heads; item++) {
        Tile tile = tile_at(p, item % tiles, tile_rows, item / tiles);
        forward_tile(p, tile, output, log_sums, scratch + omp_get_thread_num() * floats);
    }
    free(scratch);
    return 0;
}

typedef struct {
    const float *output, *log_sums, *output_gradient;
    float *query_gradient, *key_gradient, *value_gradient;
} Gradients;

static void backward_tile(const Attention *p, Tile tile, Gradients g, float *scratch) {
    Size width = round_up(p->head_dim, LANES);
    Size stride = tile.stride;
    float *queries_by_lane = take(&scratch, stride * width);
    float *slopes_by_lane = take(&scratch, stride * width);  // the output's gradient
    float *queries = take(&scratch, width * stride);         // these three are [head_dim, lanes]
    float *slopes = take(&scratch, width * stride);
    float *query_gradient = take(&scratch, width * stride);
    float *keys = take(&scratch, BLOCK * width);
    float *values = take(&scratch, BLOCK * width);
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

    for (Run run = {0}; next_run(p, tile, &run);) {
        gather_block(p, tile, &run, p->keys, keys);
        gather_block(p, tile, &run, p->values, values);
        multiply_over_width(p, tile, &run, probabilities, keys, queries);
        multiply_over_width(p, tile, &run, score_gradient, values, slopes);

        for (Size at = run.offset; at < run.end_lane; at += LANES) {
            Visible visible = visible_to(p, tile, &run, at);
            Vector log_sum = *(Vector *)(log_sums + at);
            Vector mean = *(Vector *)(means + at);
            for (Size key = 0; key < run.keys; key++) {
                Vector *probability = (Vector *)(probabilities + key * stride + at);
                Vector *gradient = (Vector *)(score_gradient + key * stride + at);
                *probability = choose(sees_key(visible, key), exponential(*probability - log_sum), broadcast(0));
                *gradient = *probability * (*gradient - mean);
            }
        }

        add_over_keys(p, tile, &run, query_gradient, keys, score_gradient);
        add_over_lanes(p, tile, &run, g.key_gradient, score_gradient, queries_by_lane, block);
        add_over_lanes(p, tile, &run, g.value_gradient, probabilities, slopes_by_lane, block);
    }

    transpose(queries_by_lane, width, query_gradient, stride, p->head_dim, tile.lanes);
    for (Size lane = 0; lane < tile.lanes; lane++) {
        float *row = g.query_gradient + head_at(p, tile, lane) * p->head_dim;
        for (Size d = 0; d < p->head_dim; d++) row[d] = queries_by_lane[lane * width + d] * (float)p->scale;
    }
}

// Many tiles add to one key's gradient. So the tiles are dealt into parts, each of which adds to its own copy in
// a fixed order. The gradients of keys and values are [parts, nodes, kv_heads, head_dim], and start at zero.
int attention_backward(const Attention *p, const float *output, const float *log_sums, const float *output_gradient,
                       float *query_gradient, float *key_gradient, float *value_gradient, Size parts, Size nodes,
                       int threads) {
    threads = threads_for(operations(p), threads);
    Size tile_rows = MIN(most_tile_rows(p), p->rows);
    Size floats = scratch_floats(p, lanes_for(p, tile_rows));
    float *scratch = allocate(threads * floats);
    if (!scratch) return 1;

#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Size item = 0; item < parts * p->kv_heads; item++) {
        Size part = item % parts;
        Size copy = part * nodes * p->kv_heads * p->head_dim;
        Gradients g = {output, log_sums, output_gradient, query_gradient, key_gradient + copy, value_gradient + copy};
        for (Size index = part; index * tile_rows < p->rows; index += parts)
            backward_tile(p, tile_at(p, index, tile_rows, item / parts), g, scratch + omp_get_thread_num() * floats);
    }
    free(scratch);
    return 0;
}
