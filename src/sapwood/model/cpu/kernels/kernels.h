// The kernels that others build on. Each returns 0, or 1 if memory ran out.

#include "halves.h"
#include "threads.h"
#include "vector.h"

typedef struct {
    const float *query;    // [rows, heads, head_dim]
    const float *keys;     // [nodes, kv_heads, head_dim]
    const float *values;   // likewise
    const int32_t *const *paths;  // for each row
    const int32_t *depths;        // of each row
    Size rows, heads, kv_heads, head_dim;
    Size node_stride, head_stride;  // of the keys and values, and of their gradients
    Size window;  // how many keys a row sees, counting back from its own
    double scale;
} Attention;

// The rows of a left factor, or the columns of a right one. Either `stride` or `step` is 1.
typedef struct {
    const float *data;
    Size count, depth;
    Size stride;  // from line to line
    Size step;    // along a line
} Lines;

int attention(const Attention *p, float *output, float *log_sums, int threads);
int int16_product(float *c, const Lines *rows, const float *panels, Size columns, Size adds, int threads);
int linear(float *y, const float *x, const float *weight, Size tokens, Size inputs, Size outputs, int threads);
int rms_norm(float *y, const float *x, const float *weight, double epsilon, Size rows, Size width, int threads);
int rotate(float *y, const float *x, const float *cos, const float *sin, Size rows, Size heads, Size head_dim,
           int threads);
int silu_gate(float *y, const float *gate, const float *up, Size rows, Size width, int threads);
