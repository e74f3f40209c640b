// Matrix products, with one side packed into panels: [width / PANEL, depth, PANEL]. Depths count operands.
//
// With the few rows that decoding has, a product reads every weight from memory and does little with it. Libraries wait
// for a block of weights and then compute; this kernel fetches the next panel while it computes with the current one.
#include "operands.h"

#define MOST_ROWS (LANES == 16 ? 8 : 6)
#define BLOCK_OPERANDS (1 << 17)  // Rows go in blocks that stay in cache while the panels pass.
#define PANEL (2 * LANES)

int lanes(void) { return LANES; }
int pair(void) { return PAIR; }
#ifdef __SSE4A__
int amd(void) { return 1; }
#else
int amd(void) { return 0; }
#endif

// From [width, depth].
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

// From [count, width] values, where the depth is operands(count).
void pack_across(const item *from, float *panels, ptrdiff_t count, ptrdiff_t width, int threads) {
  const ptrdiff_t depth = operands(count), stride = 16 * PAIR;
#pragma omp parallel for num_threads(threads)
  for (ptrdiff_t first = 0; first < count; first += stride)
    for (ptrdiff_t column = 0; column < width; column += PANEL)
      across(panels + column * depth + first / PAIR * PANEL, from + first * width + column, width, NULL,
             LEAST(stride, count - first), PANEL);
}

// What one panel's tiles share. Each fetches its part of the next panel, `stride` bytes at a step.
typedef struct {
  const float *panel, *bias;
  ptrdiff_t depth, width, stride;
} Pass;

// `rows` rows of x against one panel. It is inlined with `rows` constant, so sums stay in registers.
INLINE void tile(const int rows, const float *x, ptrdiff_t x_row, ptrdiff_t x_step, item *y, Pass pass,
                 ptrdiff_t number) {
  const char *ahead = (const char *)(pass.panel + pass.depth * PANEL) + number * pass.stride * pass.depth;
  vector left[MOST_ROWS], right[MOST_ROWS];
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    left[r] = pass.bias ? VECTOR(pass.bias) : spread(0);
    right[r] = pass.bias ? VECTOR(pass.bias + LANES) : spread(0);
    __builtin_prefetch(y + r * pass.width, 1);
  }
#pragma GCC unroll 4
  for (ptrdiff_t k = 0; k < pass.depth; k++, x += x_step, pass.panel += PANEL, ahead += pass.stride) {
    __builtin_prefetch(ahead, 0, 2);
    const vector a = VECTOR(pass.panel), b = VECTOR(pass.panel + LANES);
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
      left[r] = multiply_add(left[r], x + r * x_row, a);
      right[r] = multiply_add(right[r], x + r * x_row, b);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    store(y + r * pass.width, left[r]);
    store(y + r * pass.width + LANES, right[r]);
  }
}

#define CASE(n) \
  case n: tile(n, x + first * pass.depth, pass.depth, 1, y + first * pass.width, pass, t); break;

static void sweep_rows(const float *x, item *y, ptrdiff_t rows, Pass pass) {
  const ptrdiff_t tiles = parts(rows, MOST_ROWS);
  pass.stride = parts(PANEL * sizeof(float), tiles);
  for (ptrdiff_t t = 0; t < tiles; t++) {
    const ptrdiff_t first = rows * t / tiles;
    switch (rows * (t + 1) / tiles - first) {
      CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if MOST_ROWS > 6
      CASE(7) CASE(8)
#endif
    }
  }
}

static void sweep_panels(const float *x, item *y, ptrdiff_t rows, Pass pass) {
  const int height = PANEL / 4;
  pass.stride = parts(PANEL * sizeof(float), rows / height);
  for (ptrdiff_t first = 0; first < rows; first += height)
    tile(height, x + first / PANEL * PANEL * pass.depth + first % PANEL, 1, PANEL, y + first * pass.width, pass,
         first / height);
}

// y = x · panels + bias, which is [rows, width]. x is [rows, depth], or if `packed`, its transpose in panels.
void multiply(const float *x, ptrdiff_t packed, const float *panels, const float *bias, item *y, ptrdiff_t rows,
              ptrdiff_t depth, ptrdiff_t width, int threads) {
  const ptrdiff_t height = MOST(LEAST(BLOCK_OPERANDS / depth / PANEL * PANEL, 192), 2 * PANEL);
  const ptrdiff_t tasks = parts(rows, height) * (width / PANEL), shares = rows > height ? 12 * threads : threads;
#pragma omp parallel for collapse(2) schedule(dynamic, parts(tasks, shares)) num_threads(threads)
  for (ptrdiff_t first = 0; first < rows; first += height)
    for (ptrdiff_t column = 0; column < width; column += PANEL) {
      const Pass pass = {panels + column * depth, bias ? bias + column : NULL, depth, width};
      const ptrdiff_t count = LEAST(height, rows - first);
      (packed ? sweep_panels : sweep_rows)(x + first * depth, y + first * width + column, count, pass);
    }
}
