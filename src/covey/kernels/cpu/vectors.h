// Vectors of float32, and how they are read from tensors: of float32, or with -DNARROW, of bfloat16.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

#if defined(__AVX512F__) && LANES == 16
#define NATIVE_WIDE
#endif

// Less work than this is not worth waking threads for.
#define SMALL 16384

#define INLINE static inline __attribute__((always_inline))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));

#define VECTOR(address) (*(vector *)(address))

INLINE ptrdiff_t parts(ptrdiff_t size, ptrdiff_t most) { return (size + most - 1) / most; }

INLINE vector spread(float value) { return value - (vector){0}; }

INLINE vector choose(integers where, vector yes, vector no) {
  return (vector)((where & (integers)yes) | (~where & (integers)no));
}

// `a` if either is NaN.
INLINE vector larger(vector a, vector b) {
#ifdef NATIVE_WIDE
  return _mm512_max_ps(b, a);
#else
  return choose(b > a, b, a);
#endif
}

INLINE float total(vector x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

INLINE float largest(vector x) {
  float most = x[0];
  for (int lane = 1; lane < LANES; lane++) most = MOST(most, x[lane]);
  return most;
}

INLINE integers lane_numbers(void) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const integers *)numbers;
}

// Lanes of `a` and then `b`, by number.
INLINE vector pick(vector a, vector b, integers numbers) {
#ifdef __clang__
  vector picked;
  for (int lane = 0; lane < LANES; lane++) picked[lane] = (numbers[lane] < LANES ? a : b)[numbers[lane] % LANES];
  return picked;
#else
  return __builtin_shuffle(a, b, numbers);
#endif
}

// Lane i gets the total of x[i]. It overwrites x. Sums go first within fours of lanes, where shuffles are cheapest.
INLINE vector totals(vector x[LANES]) {
  const integers lane = lane_numbers();
  const integers near = (lane & ~3) + (lane & 1) * 2 + (lane & 2) * (LANES / 2), far = (lane & ~3) * 2 + (lane & 3);
#pragma GCC unroll 4
  for (int left = LANES / 2; left; left /= 2) {
    const integers ours = left >= LANES / 4 ? near : far, theirs = left >= LANES / 4 ? near + 1 : far + 4;
#pragma GCC unroll 8
    for (int i = 0; i < left; i++) x[i] = pick(x[2 * i], x[2 * i + 1], ours) + pick(x[2 * i], x[2 * i + 1], theirs);
  }
  return x[0];
}

// eˣ = 2ⁿ eʳ with |r| ≤ ½ ln 2, and eʳ by its series. It keeps NaN, and is 0 below −64, which avoids slow subnormals.
INLINE vector exponential(vector x) {
#ifdef NATIVE_WIDE
  x = _mm512_min_ps(spread(88.0f), x);
#else
  x = choose(x > 88.0f, spread(88.0f), x);
#endif
  const vector rounded = x * 1.44269504f + 0x1.8p23f, n = rounded - 0x1.8p23f;
  const vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vector series = r * (1.0f / 5040) + 1.0f / 720;
  series = (((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
#ifdef NATIVE_WIDE
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, spread(-64.0f), _CMP_NLT_UQ), series, n);
#else
  return choose(x < -64.0f, spread(0), series * (vector)((((integers)rounded + 127) & 0xff) << 23));
#endif
}

#ifdef NARROW
typedef uint16_t item;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

#if defined(__AVX512BF16__) && defined(NATIVE_WIDE)
#define NATIVE_NARROW

INLINE words extend(const item *from) { return (words)_mm512_cvtepu16_epi32((__m256i) * (const halves *)from); }
INLINE void store(item *to, vector x) { *(halves *)to = (halves)_mm512_cvtneps_pbh(x); }
#else
INLINE words extend(const item *from) { return __builtin_convertvector(*(const halves *)from, words); }

// Rounds to the nearest, and ties to even.
INLINE void store(item *to, vector x) {
  const words bits = (words)choose(x == x, x, spread(NAN));
  *(halves *)to = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
}
#endif

INLINE vector load(const item *from) { return (vector)(extend(from) << 16); }
#else
typedef float item;

INLINE vector load(const item *from) { return VECTOR(from); }
INLINE void store(item *to, vector x) { VECTOR(to) = x; }
#endif
