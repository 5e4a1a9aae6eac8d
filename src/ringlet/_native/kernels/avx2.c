/* The kernels for x86-64 with AVX2 and F16C. Nothing here runs before dispatch.c has asked the processor. */
#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define VECTOR_BYTES 32
#include "vectors.h"

INLINE floats load_float16(const uint8_t *from) { return _mm256_cvtph_ps((__m128i)read_lane_halves(from)); }

INLINE void store_float16(uint8_t *to, floats x) {
    write_lane_halves(to, (lane_halves)_mm256_cvtps_ph(canonical_floats(x), _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_halves(const uint8_t *from) {
    return (words)_mm256_cvtepu16_epi32((__m128i)read_lane_halves(from));
}

INLINE void store_halves(uint8_t *to, words x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x), high = _mm256_extracti128_si256((__m256i)x, 1);
    write_lane_halves(to, (lane_halves)_mm_packus_epi32(low, high));
}

INLINE unsigned lane_bits(ints mask) { return (unsigned)_mm256_movemask_ps((__m256)mask); }

#define KERNEL_TABLE ringlet_avx2_kernels
#include "all_kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
