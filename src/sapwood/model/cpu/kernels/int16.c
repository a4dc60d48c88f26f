// Matrix products in 16-bit integers, of which an x86 processor multiplies twice as many at once as of floats.
//
// A *line* is a row of the left factor or a column of the right one. It is cut into *blocks*, and each block is
// scaled to a Euclidean length that 16 bits can hold, and rounded. By the Cauchy-Schwarz inequality, the product
// of two blocks then fits in 32 bits, and is exact. Those products are scaled back, and added up as floats.
//
// A rounded line is a series of 32-bit *words*: for each block its scale, and then its numbers in pairs. A pair
// has one number from the first half of the block, and one from the second.

#include "kernels.h"

enum {
    BLOCK = 256,
    BLOCK_WORDS = 1 + BLOCK / 2,
    PANEL = 2 * LANES,  // columns that lie side by side, word for word
    TILE_ROWS = 6,
    CHUNK = 96,  // rows that a thread rounds at a time, and keeps in its cache
    SPAN = 192,  // lines side by side that a thread rounds at a time
};

static const float LENGTH = 32750;  // with room for the error of measuring it
static const float LEAST_SQUARE = 1e-30f;  // above any squares that were too small to be counted

static Size words_for(Size depth) { return divide_up(depth, BLOCK) + divide_up(depth, 2); }

// Where a line's first word lies among panels.
INLINE Size place_of(Size line, Size words) { return line / PANEL * PANEL * words + line % PANEL; }

// The sum of squares is not finite if any number is not, and so the scale passes that on to the product.
INLINE float scale_for(float squares) { return sqrtf(squares + LEAST_SQUARE) / LENGTH; }

INLINE Vector paired(Vector low, Vector high, Vector factor) {
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
    const Vector rounder = broadcast(12582912.0f);
    Bits lows = (Bits)multiply_add(low, factor, rounder);
    Bits highs = (Bits)multiply_add(high, factor, rounder);
    return (Vector)((lows & 0xffff) | (highs << 16));
}

// Rounds one line whose numbers are neighbours in memory.
static void round_along(float *words, const float *line, Size depth) {
    enum { AHEAD = 4 * BLOCK };
    for (Size start = 0; start < depth; start += BLOCK, words += BLOCK_WORDS) {
        const float *block = line + start;
        Size size = MIN(BLOCK, depth - start);
        Size pairs = divide_up(size, 2);
        Vector low_squares = broadcast(0);
        Vector high_squares = broadcast(0);
        for (Size at = 0; at < pairs; at += LANES) {
            Vector low = load(block + at, pairs - at);
            Vector high = load(block + pairs + at, size - pairs - at);
            __builtin_prefetch(block + AHEAD + 2 * at, 0, 2);
            low_squares = multiply_add(low, low, low_squares);
            high_squares = multiply_add(high, high, high_squares);
        }

        words[0] = scale_for(sum_of_lanes(low_squares + high_squares));
        Vector factor = broadcast(1 / words[0]);
        for (Size at = 0; at < pairs; at += LANES) {
            Vector low = load(block + at, pairs - at);
            Vector high = load(block + pairs + at, size - pairs - at);
            store(words + 1 + at, paired(low, high, factor), pairs - at);
        }
    }
}

// Rounds one block of up to SPAN lines that lie side by side, into `panels` that are `words` long.
static void round_across(float *panels, Size words, const Lines *m, Size start, Size first, Size count) {
    enum { AHEAD = 4 };  // the processor does not follow strides as long as these
    const float *block = m->data + start * m->step + first;
    Size size = MIN(BLOCK, m->depth - start);
    Size pairs = divide_up(size, 2);
    float factors[SPAN] = {0};
    for (Size k = 0; k < size; k++) {
        for (Size at = 0; at < count; at += LANES) {
            __builtin_prefetch(block + (k + AHEAD) * m->step + at, 0, 2);
            Vector numbers = load(block + k * m->step + at, count - at);
            *(Vector *)(factors + at) = multiply_add(numbers, numbers, *(Vector *)(factors + at));
        }
    }

    for (Size line = 0; line < round_up(count, PANEL); line++) {
        float scale = scale_for(factors[line]);
        panels[place_of(line, words)] = scale;
        factors[line] = 1 / scale;
    }
    for (Size k = 0; k < pairs; k++) {
        for (Size at = 0; at < round_up(count, PANEL); at += LANES) {
            Vector low = load(block + k * m->step + at, count - at);
            Vector high = load(block + (pairs + k) * m->step + at, pairs + k < size ? count - at : 0);
            *(Vector *)(panels + place_of(at, words) + (1 + k) * PANEL) = paired(low, high, *(Vector *)(factors + at));
        }
    }
}

// Rounds up to CHUNK lines into [count, words].
static void round_rows(float *rows, const Lines *m, Size first, Size count) {
    Size words = words_for(m->depth);
    if (m->step == 1) {
        for (Size line = 0; line < count; line++)
            round_along(rows + line * words, m->data + (first + line) * m->stride, m->depth);
        return;
    }
    float panels[CHUNK * BLOCK_WORDS];
    for (Size start = 0; start < m->depth; start += BLOCK, rows += BLOCK_WORDS) {
        round_across(panels, BLOCK_WORDS, m, start, first, count);
        Size block_words = words_for(MIN(BLOCK, m->depth - start));
        for (Size at = 0; at < count; at += PANEL)
            transpose(rows + at * words, words, panels + at * BLOCK_WORDS, PANEL, block_words, MIN(PANEL, count - at));
    }
}

typedef struct {
    float *panels;
    const Lines *columns;
    float *scratch;  // for each thread, a panel before it is transposed
} Rounding;

// An item is one block of a span of columns.
static void round_spans(const void *arguments, Size first_item, Size end, int thread) {
    const Rounding *p = arguments;
    Size words = words_for(p->columns->depth);
    Size spans = divide_up(p->columns->count, SPAN);
    for (Size item = first_item; item < end; item++) {
        Size block = item / spans;
        Size first = item % spans * SPAN;
        float *panels = p->panels + first * words + block * BLOCK_WORDS * PANEL;
        round_across(panels, words, p->columns, block * BLOCK, first, MIN(SPAN, p->columns->count - first));
    }
}

static void round_panels(const void *arguments, Size first_panel, Size end, int thread) {
    const Rounding *p = arguments;
    Size words = words_for(p->columns->depth);
    float *rows = p->scratch + thread * PANEL * words;
    for (Size first = first_panel * PANEL; first < end * PANEL; first += PANEL) {
        Size count = MIN(PANEL, p->columns->count - first);
        round_rows(rows, p->columns, first, count);
        memset(rows + count * words, 0, (PANEL - count) * words * sizeof(float));
        transpose(p->panels + first * words, PANEL, rows, words, PANEL, words);
    }
}

// Rounds the columns of a right factor into [panels, words, PANEL].
int int16_round(float *panels, const Lines *columns, int threads) {
    Rounding p = {panels, columns, allocate(threads * PANEL * words_for(columns->depth))};
    if (!p.scratch) return 1;
    if (columns->step == 1) {
        share(round_panels, &p, divide_up(columns->count, PANEL), ELEMENT_COST * PANEL * columns->depth, threads);
    } else {
        Size items = divide_up(columns->depth, BLOCK) * divide_up(columns->count, SPAN);
        share(round_spans, &p, items, ELEMENT_COST * BLOCK * SPAN, threads);
    }
    free(p.scratch);
    return 0;
}

typedef struct {
    float *c;
    Size c_stride;
    Size columns;  // that are left in `c`
    const float *rows, *panel;
    Size depth;
    bool adds;
    const float *ahead;  // its share of the next panel, which may have to come from main memory
    Size ahead_step;
} Tile;

// The sums of a block stay in registers. `rows` is a constant wherever this is inlined.
INLINE void multiply_words(Tile t, int rows) {
    Size words = words_for(t.depth);
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) __builtin_prefetch(t.c + row * t.c_stride, 1);

    for (Size start = 0; start < words; start += BLOCK_WORDS) {
        Mask sums[TILE_ROWS][2] = {0};
        Size end = MIN(words, start + BLOCK_WORDS);
#pragma GCC unroll 2
        for (Size k = start + 1; k < end; k++) {
            __builtin_prefetch(t.ahead + k * t.ahead_step, 0, 2);
#pragma GCC unroll 6
            for (int row = 0; row < rows; row++) {
                Mask pair = *(const Word *)(t.rows + row * words + k) - (Mask){0};
#pragma GCC unroll 2
                for (int v = 0; v < 2; v++)
                    sums[row][v] = multiply_pairs(pair, *(const Mask *)(t.panel + k * PANEL + v * LANES), sums[row][v]);
            }
        }

#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
#pragma GCC unroll 2
            for (int v = 0; v < 2; v++) {
                float *c = t.c + row * t.c_stride + v * LANES;
                Size left = t.columns - v * LANES;
                Vector scaled = __builtin_convertvector(sums[row][v], Vector) * t.rows[row * words + start];
                Vector scales = *(const Vector *)(t.panel + start * PANEL + v * LANES);
                store(c, multiply_add(scaled, scales, t.adds || start ? load(c, left) : broadcast(0)), left);
            }
        }
    }
}

static void multiply_panel(Tile t, Size rows) {
    Size words = words_for(t.depth);
    Size tiles = divide_up(rows, TILE_ROWS);
    t.ahead = t.panel + PANEL * words;
    t.ahead_step = divide_up(PANEL, tiles);
    for (; tiles; tiles--) {
        Size tile_rows = divide_up(rows, tiles);  // of about one size, as a thin one is slow
        switch (tile_rows) {
            case 1: multiply_words(t, 1); break;
            case 2: multiply_words(t, 2); break;
            case 3: multiply_words(t, 3); break;
            case 4: multiply_words(t, 4); break;
            case 5: multiply_words(t, 5); break;
            default: multiply_words(t, 6);
        }
        rows -= tile_rows;
        t.c += tile_rows * t.c_stride;
        t.rows += tile_rows * words;
        t.ahead += t.ahead_step * words;
    }
}

typedef struct {
    float *c;
    const Lines *rows;
    const float *panels;
    Size columns;
    bool adds;
    float *scratch;        // for each thread, a chunk of rounded rows
    Size *rounded_chunks;  // and which chunk that is
} Int16Product;

// An item is a panel times a chunk of rows.
static void multiply_panels(const void *arguments, Size first, Size end, int thread) {
    const Int16Product *p = arguments;
    Size words = words_for(p->rows->depth);
    Size panels = divide_up(p->columns, PANEL);
    float *rounded = p->scratch + thread * MIN(CHUNK, p->rows->count) * words;
    for (Size item = first; item < end; item++) {
        Size chunk = item / panels;
        Size first_row = chunk * CHUNK;
        Size count = MIN(CHUNK, p->rows->count - first_row);
        if (chunk != p->rounded_chunks[thread]) {
            round_rows(rounded, p->rows, first_row, count);
            p->rounded_chunks[thread] = chunk;
        }

        Size first_column = item % panels * PANEL;
        Tile tile = {
            .c = p->c + first_row * p->columns + first_column,
            .c_stride = p->columns,
            .columns = p->columns - first_column,
            .rows = rounded,
            .panel = p->panels + first_column * words,
            .depth = p->rows->depth,
            .adds = p->adds,
        };
        multiply_panel(tile, count);
    }
}

// c = rows @ panels, or with `adds`, c += that. `c` is [rows, columns], and `panels` come from `int16_round`.
int int16_product(float *c, const Lines *rows, const float *panels, Size columns, Size adds, int threads) {
    Size chunk_size = MIN(CHUNK, rows->count);
    float *scratch = allocate(threads * chunk_size * words_for(rows->depth));
    if (!scratch) return 1;
    Size rounded_chunks[threads];
    for (int thread = 0; thread < threads; thread++) rounded_chunks[thread] = -1;

    Int16Product p = {c, rows, panels, columns, adds, scratch, rounded_chunks};
    Size items = divide_up(rows->count, CHUNK) * divide_up(columns, PANEL);
    // With few rows, the cost is that of reading the panel.
    share(multiply_panels, &p, items, MAX(chunk_size, ELEMENT_COST) * rows->depth * PANEL, threads);
    free(scratch);
    return 0;
}
