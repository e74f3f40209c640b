// Attention for one tile of queries, a block of keys at a time (FlashAttention: Dao et al. 2022).
//
// A tile is held transposed, with a query in each lane, so softmax needs no sums across lanes. A query at some depth in
// its sequence sees the keys at depths (depth − window, depth].
#pragma once
#include "vectors.h"

#define QUERIES 48
#define KEYS 64
#define WIDEST 256
#define MASKED -1e30f

typedef float Columns[WIDEST][QUERIES];

typedef struct {
  ptrdiff_t heads, key_heads, width, window;
  float scale;
} Shape;

typedef struct {
  int count, vectors;
  ptrdiff_t at[QUERIES];  // Each query's place among all positions' heads.
  int32_t depth[QUERIES];
  Columns queries;  // Scaled.
} Tile;

// Softmax so far: each query's largest score, and relative to that, the sum of its weights and its weighted values.
typedef struct {
  float most[QUERIES], sum[QUERIES];
  Columns values;
} Running;

// `count` keys and values, `stride` apart, of which the first is at `depth`.
typedef struct {
  const item *keys, *values;
  ptrdiff_t stride, count, depth;
} Run;

typedef struct {
  float keys[KEYS * WIDEST], values[KEYS * WIDEST], scores[KEYS][QUERIES];
} Block;

// It is inlined with `rows` and `vectors` constant, so sums stay in registers.
INLINE void patch(const int rows, const int vectors, int add, float *c, ptrdiff_t c_row, const float *a,
                  ptrdiff_t a_row, ptrdiff_t a_step, const float *b, ptrdiff_t b_row, ptrdiff_t steps) {
  vector sums[4][3];
#pragma GCC unroll 12
  for (int i = 0; i < rows * vectors; i++)
    sums[i / vectors][i % vectors] = add ? VECTOR(c + i / vectors * c_row + i % vectors * LANES) : spread(0);
#pragma GCC unroll 2
  for (; steps; steps--, a += a_step, b += b_row)
#pragma GCC unroll 12
    for (int i = 0; i < rows * vectors; i++)
      sums[i / vectors][i % vectors] += a[i / vectors * a_row] * VECTOR(b + i % vectors * LANES);
#pragma GCC unroll 12
  for (int i = 0; i < rows * vectors; i++)
    VECTOR(c + i / vectors * c_row + i % vectors * LANES) = sums[i / vectors][i % vectors];
}

#define PATCHES(n)                                                                                     \
  case n:                                                                                              \
    for (; row + 4 <= rows; row += 4)                                                                  \
      patch(4, n, add, c + row * c_row, c_row, a + row * a_row, a_row, a_step, b, b_row, steps);       \
    for (; row < rows; row++)                                                                          \
      patch(1, n, add, c + row * c_row, c_row, a + row * a_row, a_row, a_step, b, b_row, steps);       \
    break;

// C = A B, or with `add`, C += A B. A is [rows, steps] with any strides; a row of B or C is `vectors` vectors.
static void product(int add, float *c, ptrdiff_t c_row, const float *a, ptrdiff_t a_row, ptrdiff_t a_step,
                    const float *b, ptrdiff_t b_row, ptrdiff_t rows, ptrdiff_t steps, int vectors) {
  for (int taken; vectors; vectors -= taken, b += taken * LANES, c += taken * LANES) {
    ptrdiff_t row = 0;
    switch (taken = vectors == 4 ? 2 : LEAST(vectors, 3)) { PATCHES(1) PATCHES(2) PATCHES(3) }
  }
}

INLINE void widen(float *to, const item *from, ptrdiff_t width, float scale) {
  for (ptrdiff_t d = 0; d < width; d += LANES) VECTOR(to + d) = load(from + d) * scale;
}

// The tile's rows of `from`, as columns. Spare lanes get zeros.
static void gather(Columns to, const Tile *tile, const item *from, ptrdiff_t width, float scale) {
  float row[WIDEST];
  for (ptrdiff_t d = 0; d < width; d++) VECTOR(to[d] + (tile->vectors - 1) * LANES) = spread(0);
  for (int q = 0; q < tile->count; q++) {
    widen(row, from + tile->at[q] * width, width, scale);
    for (ptrdiff_t d = 0; d < width; d++) to[d][q] = row[d];
  }
}

// Column `q` of `from`, as a row.
static void scatter(item *to, Columns from, int q, ptrdiff_t width, float scale) {
  float row[WIDEST];
  for (ptrdiff_t d = 0; d < width; d++) row[d] = from[d][q];
  for (ptrdiff_t d = 0; d < width; d += LANES) store(to + d, VECTOR(row + d) * scale);
}

// Completes a tile whose `count`, `at` and `depth` are set.
static void fill(Tile *tile, const item *queries, Shape shape) {
  tile->vectors = (tile->count + LANES - 1) / LANES;
  for (int q = tile->count; q < tile->vectors * LANES; q++) tile->depth[q] = tile->depth[0];
  gather(tile->queries, tile, queries, shape.width, shape.scale);
}

static void begin(Running *running, const Tile *tile, Shape shape) {
  for (int q = 0; q < tile->vectors * LANES; q += LANES) {
    // Above any masked score, so that those weigh nothing even before a query has seen a key.
    VECTOR(running->most + q) = spread(MASKED / 2);
    VECTOR(running->sum + q) = spread(0);
    for (ptrdiff_t d = 0; d < shape.width; d++) VECTOR(running->values[d] + q) = spread(0);
  }
}

// Reads and scores the run's next block that the tile can see, from key `*first` on. Returns its number of keys.
static ptrdiff_t score(Block *block, const Tile *tile, Run run, ptrdiff_t *first, Shape shape) {
  ptrdiff_t shallowest = tile->depth[0], deepest = tile->depth[0];
  for (int q = 1; q < tile->count; q++) {
    shallowest = LEAST(shallowest, tile->depth[q]);
    deepest = MOST(deepest, tile->depth[q]);
  }
  *first = MOST(*first, shallowest - shape.window + 1 - run.depth);
  const ptrdiff_t left = LEAST(run.count, deepest + 1 - run.depth) - *first, count = LEAST(left, KEYS);
  if (count <= 0) return 0;
  for (ptrdiff_t k = 0; k < count; k++) {
    widen(block->keys + k * shape.width, run.keys + (*first + k) * run.stride, shape.width, 1);
    widen(block->values + k * shape.width, run.values + (*first + k) * run.stride, shape.width, 1);
  }
  product(0, *block->scores, QUERIES, block->keys, shape.width, 1, *tile->queries, QUERIES, count, shape.width,
          tile->vectors);
  for (ptrdiff_t k = 0, depth = run.depth + *first; k < count; k++, depth++) {
    if (depth <= shallowest && depth > deepest - shape.window) continue;
    for (int q = 0; q < tile->vectors * LANES; q += LANES) {
      const integers back = *(const integers *)(tile->depth + q) - (int32_t)depth;
      const integers visible = (back >= 0) & (back < (int32_t)shape.window);
      VECTOR(block->scores[k] + q) = choose(visible, VECTOR(block->scores[k] + q), spread(MASKED));
    }
  }
  return count;
}

static void absorb(Running *running, const Tile *tile, Run run, Shape shape) {
  Block block;
  for (ptrdiff_t first = 0, count; (count = score(&block, tile, run, &first, shape)); first += count) {
    for (int q = 0; q < tile->vectors * LANES; q += LANES) {
      vector most = VECTOR(running->most + q);
      for (ptrdiff_t k = 0; k < count; k++) most = larger(most, VECTOR(block.scores[k] + q));
      const vector kept = exponential(VECTOR(running->most + q) - most);
      vector sum = VECTOR(running->sum + q) * kept;
      for (ptrdiff_t k = 0; k < count; k++)
        sum += VECTOR(block.scores[k] + q) = exponential(VECTOR(block.scores[k] + q) - most);
      for (ptrdiff_t d = 0; d < shape.width; d++) VECTOR(running->values[d] + q) *= kept;
      VECTOR(running->most + q) = most;
      VECTOR(running->sum + q) = sum;
    }
    product(1, *running->values, QUERIES, block.values, 1, shape.width, *block.scores, QUERIES, shape.width, count,
            tile->vectors);
  }
}

static void finish(item *outputs, Running *running, const Tile *tile, Shape shape) {
  for (int q = 0; q < tile->count; q++)
    scatter(outputs + tile->at[q] * shape.width, running->values, q, shape.width, 1 / running->sum[q]);
}
