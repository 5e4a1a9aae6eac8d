/* The list of kernels. A kernel's number is its place here; twin.py keeps the same order.
 *
 * X(name, out, a, b, aux) gives the bytes that each operand holds per element.
 */
#ifndef RINGLET_CATALOGUE_H
#define RINGLET_CATALOGUE_H

#include <stddef.h>
#include <stdint.h>

#define REDUCTIONS(X, type, size)         \
    X(sum_##type, size, size, size, 0)    \
    X(min_##type, size, size, size, 0)    \
    X(max_##type, size, size, size, 0)    \
    X(prod_##type, size, size, size, 0)

#define FLOAT_KERNELS(X, type, size)      \
    REDUCTIONS(X, type, size)             \
    X(blend_##type, size, size, size, 0)  \
    X(scale_##type, size, size, 0, 0)     \
    X(to_float32_##type, 4, size, 0, 0)   \
    X(from_float32_##type, size, 4, 0, 0)

#define INTEGER_KERNELS(X, type, size)    \
    REDUCTIONS(X, type, size)             \
    X(band_##type, size, size, size, 0)   \
    X(bor_##type, size, size, size, 0)    \
    X(bxor_##type, size, size, size, 0)

#define CATALOGUE(X)                \
    FLOAT_KERNELS(X, float16, 2)    \
    FLOAT_KERNELS(X, bfloat16, 2)   \
    FLOAT_KERNELS(X, float32, 4)    \
    FLOAT_KERNELS(X, float64, 8)    \
    INTEGER_KERNELS(X, int8, 1)     \
    INTEGER_KERNELS(X, int16, 2)    \
    INTEGER_KERNELS(X, int32, 4)    \
    INTEGER_KERNELS(X, int64, 8)    \
    INTEGER_KERNELS(X, uint8, 1)    \
    INTEGER_KERNELS(X, uint16, 2)   \
    INTEGER_KERNELS(X, uint32, 4)   \
    INTEGER_KERNELS(X, uint64, 8)   \
    INTEGER_KERNELS(X, boolean, 1)

#define UNUSED __attribute__((unused))
#define KERNEL_PARAMETERS                                                                             \
    uint8_t *out UNUSED, const uint8_t *a UNUSED, const uint8_t *b UNUSED, uint8_t *aux UNUSED, size_t count, \
        const double *coefficients UNUSED

typedef void (*kernel)(KERNEL_PARAMETERS);

/* One table for each instruction set, each compiled from all_kernels.h. */
extern const kernel ringlet_scalar_kernels[], ringlet_avx2_kernels[], ringlet_neon_kernels[];

#endif
