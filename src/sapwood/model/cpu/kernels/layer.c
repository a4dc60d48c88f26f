// A whole layer of a model like Llama, for the sampler, with the arithmetic of the modules that it stands for.

#include "kernels.h"

typedef struct {
    const float *weight;  // NULL if the model has no such norm
    double epsilon;
} Norm;

typedef struct {
    const float *weight, *bias;
    const float *rounded;  // the weight from `int16_round`, or NULL to multiply in float32
    Size inputs, outputs;
    Size gives_float16;
    char *kept;  // where the learner will look for its outputs, or NULL
} Linear;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Linear query, key, value, output, gate, up, down;
    char *kept_attention, *kept_log_sums, *kept_output;
    Size kept_stride;  // in bytes, from one node to the next
} Layer;

typedef struct {
    const Layer *layer;
    const int64_t *nodes;  // of each row
    Size rows;
    int threads;
} Pass;

// What is done to each row of [rows, width] outputs, in this order, in one pass over them.
typedef struct {
    const float *residual;  // is added, if it is there
    bool rounds;            // to float16, whether or not they are kept
    char *kept;             // they are copied to their nodes' places here, if it is there
    const float *bias;      // is added, if it is there
} Finish;

typedef struct {
    Pass pass;
    float *outputs;
    Size width;
    Finish finish;
} Finishing;

static void add_to(float *row, const float *other, Size width) {
    for (Size at = 0; at < width; at += LANES)
        store(row + at, load(row + at, width - at) + load(other + at, width - at), width - at);
}

static void round_to_float16(float *row, uint16_t *kept, Size width) {
    for (Size at = 0; at < width; at += LANES) {
        Halves rounded = to_float16(load(row + at, width - at));
        store(row + at, from_float16(rounded), width - at);
        if (kept) store_halves(kept + at, rounded, width - at);
    }
}

static void finish_rows(const void *arguments, Size first, Size end, int thread) {
    const Finishing p = *(const Finishing *)arguments;
    const Finish f = p.finish;
    for (Size index = first; index < end; index++) {
        float *row = p.outputs + index * p.width;
        void *kept = f.kept ? f.kept + p.pass.nodes[index] * p.pass.layer->kept_stride : NULL;
        if (f.residual) add_to(row, f.residual + index * p.width, p.width);
        if (f.rounds) round_to_float16(row, kept, p.width);
        else if (kept) memcpy(kept, row, p.width * sizeof(float));
        if (f.bias) add_to(row, f.bias, p.width);
    }
}

static void finish(Pass pass, float *outputs, Size width, Finish f) {
    if (f.residual || f.rounds || f.kept || f.bias)
        share(finish_rows, &(Finishing){pass, outputs, width, f}, pass.rows, ELEMENT_COST * width, pass.threads);
}

static int project(Pass pass, Linear layer, float *y, const float *x) {
    Lines rows = {.data = x, .count = pass.rows, .depth = layer.inputs, .stride = layer.inputs, .step = 1};
    int failed = layer.rounded ? int16_product(y, &rows, layer.rounded, layer.outputs, false, pass.threads)
                               : linear(y, x, layer.weight, pass.rows, layer.inputs, layer.outputs, pass.threads);
    finish(pass, y, layer.outputs, (Finish){.rounds = layer.gives_float16, .kept = layer.kept, .bias = layer.bias});
    return failed;
}

// Copies each row of keys or values to its node's place in the cache.
static void store_in_cache(Pass pass, const Attention *p, const float *cache, const float *from) {
    for (Size row = 0; row < pass.rows; row++) {
        for (Size head = 0; head < p->kv_heads; head++) {
            float *to = (float *)cache + pass.nodes[row] * p->node_stride + head * p->head_stride;
            memcpy(to, from + (row * p->kv_heads + head) * p->head_dim, p->head_dim * sizeof(float));
        }
    }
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
    float *halfway = take(&scratch, p.rows * width);  // the hidden states after attention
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
    store_in_cache(pass, &p, p.keys, key);
    store_in_cache(pass, &p, p.values, value);

    p.query = query;
    failed |= attention(&p, attended, log_sums, threads);
    finish(pass, attended, query_width, (Finish){.kept = layer->kept_attention});
    finish(pass, log_sums, p.heads, (Finish){.kept = layer->kept_log_sums});
    failed |= project(pass, layer->output, halfway, attended);
    finish(pass, halfway, width, (Finish){.residual = x});

    normalise(pass, layer->mlp_norm, normed, halfway, p.rows, width);
    failed |= project(pass, layer->gate, gate, normed);
    failed |= project(pass, layer->up, up, normed);
    silu_gate(gate, gate, up, p.rows, inner_width, threads);
    failed |= project(pass, layer->down, y, gate);
    finish(pass, y, width, (Finish){.residual = halfway, .kept = layer->kept_output});

    free(allocation);
    return failed;
}
