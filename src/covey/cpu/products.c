// y = x Wᵀ + bias, with W packed beforehand. Depths count operands.
//
// With the few rows that decoding has, a product reads every weight from memory and does little with it. Libraries wait
// for a block of weights and then compute; this kernel fetches the next panel while it computes with the current one.
#include "operands.h"

#define MOST_ROWS (LANES == 16 ? 8 : 6)
#define BLOCK_ROWS 144
#define PANEL (2 * LANES)

int lanes(void) { return LANES; }
int pair(void) { return PAIR; }

// W is [width, depth], and panels is [width / PANEL, depth, PANEL].
void pack(const float *weights, float *panels, ptrdiff_t depth, ptrdiff_t width, int threads) {
#pragma omp parallel for num_threads(threads)
  for (ptrdiff_t column = 0; column < width; column += PANEL) {
    const float *from = weights + column * depth;
    float *to = panels + column * depth;
    ptrdiff_t k = 0;
    for (; k + 4 <= depth; k += 4)
      for (int n = 0; n < PANEL; n += 4) {
        __m128 rows[4];
        for (int i = 0; i < 4; i++) rows[i] = _mm_loadu_ps(from + (n + i) * depth + k);
        __builtin_prefetch(from + PANEL * depth + k * PANEL + 4 * n);
        _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
        for (int i = 0; i < 4; i++) _mm_storeu_ps(to + (k + i) * PANEL + n, rows[i]);
      }
    for (; k < depth; k++)
      for (int n = 0; n < PANEL; n++) to[k * PANEL + n] = from[n * depth + k];
  }
}

// `rows` rows of x against one [depth, PANEL] panel. It is inlined with `rows` constant, so sums stay in registers.
INLINE void tile(const int rows, const float *x, const float *panel, const float *bias, item *y, ptrdiff_t depth,
                 ptrdiff_t width, const char *ahead, ptrdiff_t stride) {
  vector left[MOST_ROWS], right[MOST_ROWS];
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    left[r] = bias ? *(const vector *)bias : (vector){0};
    right[r] = bias ? *(const vector *)(bias + LANES) : (vector){0};
  }
#pragma GCC unroll 4
  for (ptrdiff_t k = 0; k < depth; k++, panel += PANEL, ahead += stride) {
    __builtin_prefetch(ahead, 0, 2);
    const vector a = *(const vector *)panel, b = *(const vector *)(panel + LANES);
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
      left[r] = multiply_add(left[r], x + r * depth + k, a);
      right[r] = multiply_add(right[r], x + r * depth + k, b);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    store(y + r * width, left[r]);
    store(y + r * width + LANES, right[r]);
  }
}

#define CASE(n) \
  case n: tile(n, x + first * depth, panel, own_bias, y + first * width + column, depth, width, ahead, stride); break;

// x is [rows, depth], and y is [rows, width].
static void multiply_block(const float *x, const float *panels, const float *bias, item *y, ptrdiff_t rows,
                           ptrdiff_t depth, ptrdiff_t width) {
  const ptrdiff_t tiles = (rows + MOST_ROWS - 1) / MOST_ROWS;
  const ptrdiff_t stride = (PANEL * sizeof(float) + tiles - 1) / tiles;  // Each tile fetches its share of a panel.
#pragma omp for schedule(static) nowait
  for (ptrdiff_t column = 0; column < width; column += PANEL) {
    const float *panel = panels + column * depth, *own_bias = bias ? bias + column : NULL;
    for (ptrdiff_t t = 0; t < tiles; t++) {
      const ptrdiff_t first = rows * t / tiles;
      const char *ahead = (const char *)(panel + depth * PANEL) + t * stride * depth;
      switch (rows * (t + 1) / tiles - first) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if MOST_ROWS > 6
        CASE(7) CASE(8)
#endif
      }
    }
  }
}

// Rows go in blocks that stay in cache while the panels pass.
void multiply(const float *x, const float *panels, const float *bias, item *y, ptrdiff_t rows, ptrdiff_t depth,
              ptrdiff_t width, int threads) {
  const ptrdiff_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
#pragma omp parallel num_threads(threads)
  for (ptrdiff_t block = 0; block < blocks; block++) {
    const ptrdiff_t first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
    multiply_block(x + first * depth, panels, bias, y + first * width, count, depth, width);
  }
}
