// y = x Wᵀ + bias in float32, with W packed beforehand.
//
// With the few rows that decoding has, a product reads every weight from memory and does little with it. Libraries wait
// for a block of weights and then compute; this kernel fetches the next panel while it computes with the current one.
#include "vectors.h"

#define MOST_ROWS (LANES == 16 ? 8 : 6)
#define BLOCK_ROWS 144
#define PANEL (2 * LANES)

int lanes(void) { return LANES; }

// `rows` rows of x against one [depth, PANEL] panel. It is inlined with `rows` constant, so sums stay in registers.
INLINE void tile(const int rows, const float *x, const float *panel, const float *bias, float *y, ptrdiff_t depth,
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
      left[r] += a * x[r * depth + k];
      right[r] += b * x[r * depth + k];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    *(vector *)(y + r * width) = left[r];
    *(vector *)(y + r * width + LANES) = right[r];
  }
}

#define CASE(n) \
  case n: tile(n, x + first * depth, panel, own_bias, y + first * width + column, depth, width, ahead, stride); break;

// x is [rows, depth], panels is [width / PANEL, depth, PANEL], and y is [rows, width].
static void multiply_block(const float *x, const float *panels, const float *bias, float *y, ptrdiff_t rows,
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
void multiply(const float *x, const float *panels, const float *bias, float *y, ptrdiff_t rows, ptrdiff_t depth,
              ptrdiff_t width, int threads) {
  const ptrdiff_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
#pragma omp parallel num_threads(threads)
  for (ptrdiff_t block = 0; block < blocks; block++) {
    const ptrdiff_t first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
    multiply_block(x + first * depth, panels, bias, y + first * width, count, depth, width);
  }
}
