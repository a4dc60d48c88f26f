// A whole layer of a model like Llama, for the sampler, with the arithmetic of the modules that it stands for.

#include "kernels.h"

typedef struct {
    const float *weight;  // NULL if the model has no such norm
    double epsilon;
} Norm;

typedef struct {
    const float *weight, *bias;
    Size inputs, outputs;
    float *kept;  // where the learner will look for its outputs, or NULL
} Linear;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Linear query, key, value, output, gate, up, down;
    float *kept_attention, *kept_log_sums, *kept_output;
    Size kept_stride;  // from one node to the next
} Layer;

typedef struct {
    const Layer *layer;
    const int64_t *nodes;  // of each row
    Size rows;
    int threads;
} Pass;

static int threads_by_row(Pass pass, Size width) {
    return threads_for(ELEMENT_COST * pass.rows * width, pass.threads);
}

// Copies each row to its node's place.
static void scatter(Pass pass, float *to, Size stride, const float *from, Size width) {
#pragma omp parallel for schedule(guided) num_threads(threads_by_row(pass, width))
    for (Size row = 0; row < pass.rows; row++)
        memcpy(to + pass.nodes[row] * stride, from + row * width, width * sizeof(float));
}

static void keep(Pass pass, float *kept, const float *outputs, Size width) {
    if (kept) scatter(pass, kept, pass.layer->kept_stride, outputs, width);
}

// sum = x + other, where `other` has a stride of 0 if it is one row for all.
static void add(Pass pass, float *sum, const float *x, const float *other, Size stride, Size width) {
#pragma omp parallel for schedule(guided) num_threads(threads_by_row(pass, width))
    for (Size row = 0; row < pass.rows; row++) {
        for (Size at = 0; at < width; at += LANES) {
            Size left = width - at;
            store(sum + row * width + at, load(x + row * width + at, left) + load(other + row * stride + at, left), left);
        }
    }
}

static int project(Pass pass, Linear layer, float *y, const float *x) {
    if (linear(y, x, layer.weight, pass.rows, layer.inputs, layer.outputs, pass.threads)) return 1;
    keep(pass, layer.kept, y, layer.outputs);
    if (layer.bias) add(pass, y, y, layer.bias, 0, layer.outputs);
    return 0;
}

static void normalise(Pass pass, Norm norm, float *y, const float *x, Size rows, Size width) {
    if (norm.weight) rms_norm(y, x, norm.weight, norm.epsilon, rows, width, pass.threads);
}

// `y` and `x` are [rows, width]. `cached` has the cache's keys and values, to which those of `nodes` are added.
int decoder_layer(float *y, const float *x, const Layer *layer, const Attention *cached, const int64_t *nodes,
                  const float *cos, const float *sin, int threads) {
    Attention p = *cached;
    Pass pass = {layer, nodes, p.rows, threads};
    Size width = layer->query.inputs;
    Size query_width = layer->query.outputs;
    Size key_width = layer->key.outputs;
    Size inner_width = layer->gate.outputs;

    float *allocation = allocate(p.rows * (2 * (width + query_width + key_width + inner_width) + p.heads));
    if (!allocation) return 1;
    float *scratch = allocation;
    float *normed = take(&scratch, p.rows * width);
    float *update = take(&scratch, p.rows * width);
    float *query = take(&scratch, p.rows * query_width);
    float *attended = take(&scratch, p.rows * query_width);
    float *key = take(&scratch, p.rows * key_width);
    float *value = take(&scratch, p.rows * key_width);
    float *gate = take(&scratch, p.rows * inner_width);
    float *up = take(&scratch, p.rows * inner_width);
    float *log_sums = take(&scratch, p.rows * p.heads);
    int failed = 0;

    normalise(pass, layer->attention_norm, normed, x, p.rows, width);
    failed |= project(pass, layer->query, query, normed);
    failed |= project(pass, layer->key, key, normed);
    failed |= project(pass, layer->value, value, normed);
    normalise(pass, layer->query_norm, query, query, p.rows * p.heads, p.head_dim);
    normalise(pass, layer->key_norm, key, key, p.rows * p.kv_heads, p.head_dim);
    rotate(query, query, cos, sin, p.rows, p.heads, p.head_dim, threads);
    rotate(key, key, cos, sin, p.rows, p.kv_heads, p.head_dim, threads);
    scatter(pass, (float *)p.keys, key_width, key, key_width);
    scatter(pass, (float *)p.values, key_width, value, key_width);

    p.query = query;
    failed |= attention(&p, attended, log_sums, threads);
    keep(pass, layer->kept_attention, attended, query_width);
    keep(pass, layer->kept_log_sums, log_sums, p.heads);
    failed |= project(pass, layer->output, update, attended);
    add(pass, y, x, update, width, width);

    normalise(pass, layer->mlp_norm, normed, y, p.rows, width);
    failed |= project(pass, layer->gate, gate, normed);
    failed |= project(pass, layer->up, up, normed);
    silu_gate(gate, gate, up, p.rows, inner_width, threads);
    failed |= project(pass, layer->down, update, gate);
    add(pass, y, y, update, width, width);
    keep(pass, layer->kept_output, y, width);

    free(allocation);
    return failed;
}
