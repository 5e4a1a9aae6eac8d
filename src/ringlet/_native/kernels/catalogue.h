/* The list of kernels. A kernel's number is its place here; twin.py keeps the same order.
 *
 * X(name, out, a, b, aux) gives the bytes that each operand holds per element, or one of the special sizes.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels.h"

enum { BLOCK = 256, SPAN = 65536, TILE = 4096 };
enum {
    INT8_BLOCKS = -1, /* a byte for each element, and four for each BLOCK */
    ONE_BYTE = -2,
    ONE_SPAN = -3, /* SPAN float32 values; the count is then at most SPAN */
    INT4_BLOCKS = -4,
    SPARSE_FORM = -5,
    ONE_TILE = -6, /* as ONE_SPAN, for TILE */
};

static inline size_t int4_bytes(size_t count) { return (count + 1) / 2 + (count + BLOCK - 1) / BLOCK * 4; }

/* Of the sparse form of `count` entries, from 1 to TILE. */
static inline size_t low_bits(size_t count) { return (size_t)(31 - __builtin_clz((unsigned)(TILE / count))); }
static inline size_t sparse_bytes(size_t count) {
    return int4_bytes(count) + (count * (low_bits(count) + 1) + (TILE >> low_bits(count)) + 7) / 8;
}

#define REDUCTIONS(X, type, size)      \
    X(sum_##type, size, size, size, 0) \
    X(min_##type, size, size, size, 0) \
    X(max_##type, size, size, size, 0) \
    X(prod_##type, size, size, size, 0)

#define FLOAT_KERNELS(X, type, size)     \
    REDUCTIONS(X, type, size)            \
    X(blend_##type, size, size, size, 0) \
    X(stage_##type, 4, size, 4, 0)       \
    X(to_float32_##type, 4, size, 0, 0)  \
    X(from_float32_##type, size, 4, 0, 0)

#define INTEGER_KERNELS(X, type, size)  \
    REDUCTIONS(X, type, size)           \
    X(band_##type, size, size, size, 0) \
    X(bor_##type, size, size, size, 0)  \
    X(bxor_##type, size, size, size, 0)

#define FORM_KERNELS(X, form, size)                   \
    X(pack_##form##_float32, size, 4, 0, 4)           \
    X(add_##form##_float32, 4, size, 4, 0)            \
    X(unpack_##form##_float16, 2, size, 0, ONE_BYTE)  \
    X(unpack_##form##_bfloat16, 2, size, 0, ONE_BYTE) \
    X(unpack_##form##_float32, 4, size, 0, ONE_BYTE)  \
    X(unpack_##form##_float64, 8, size, 0, ONE_BYTE)

#define CATALOGUE(X)                                      \
    FLOAT_KERNELS(X, float16, 2)                          \
    FLOAT_KERNELS(X, bfloat16, 2)                         \
    FLOAT_KERNELS(X, float32, 4)                          \
    FLOAT_KERNELS(X, float64, 8)                          \
    INTEGER_KERNELS(X, int8, 1)                           \
    INTEGER_KERNELS(X, int16, 2)                          \
    INTEGER_KERNELS(X, int32, 4)                          \
    INTEGER_KERNELS(X, int64, 8)                          \
    INTEGER_KERNELS(X, uint8, 1)                          \
    INTEGER_KERNELS(X, uint16, 2)                         \
    INTEGER_KERNELS(X, uint32, 4)                         \
    INTEGER_KERNELS(X, uint64, 8)                         \
    INTEGER_KERNELS(X, boolean, 1)                        \
    FORM_KERNELS(X, bf16, 2)                              \
    FORM_KERNELS(X, fp16, 2)                              \
    FORM_KERNELS(X, int8, INT8_BLOCKS)                    \
    FORM_KERNELS(X, int4, INT4_BLOCKS)                    \
    X(select_float32, 6, 0, 0, ONE_SPAN)                  \
    X(scatter_float32, ONE_SPAN, 6, 0, ONE_BYTE)          \
    X(select_sparse_float32, SPARSE_FORM, 0, 0, ONE_TILE) \
    X(scatter_sparse_float32, ONE_TILE, SPARSE_FORM, 0, ONE_BYTE)

#define PLUS_ONE(name, out, a, b, aux) +1
enum { KERNEL_COUNT = 0 CATALOGUE(PLUS_ONE) };

#define UNUSED __attribute__((unused))
#define KERNEL_PARAMETERS                                                                       \
    uint8_t *out UNUSED, const uint8_t *a UNUSED, const uint8_t *b UNUSED, uint8_t *aux UNUSED, \
        size_t count, const double *coefficients UNUSED

#define LOW_RANK_PARAMETERS \
    float *matrix UNUSED, float *left, float *right UNUSED, size_t rows, size_t columns UNUSED, size_t rank

typedef struct {
    void (*streaming[KERNEL_COUNT])(KERNEL_PARAMETERS);
    void (*low_rank[RINGLET_LOW_RANK_STEPS])(LOW_RANK_PARAMETERS);
} kernel_table;

/* One table for each instruction set, each compiled from all_kernels.h. */
extern const kernel_table ringlet_scalar_kernels, ringlet_avx2_kernels, ringlet_neon_kernels;
