/* Streaming arithmetic on buffers, dispatched by number. Nothing here touches Python.
 *
 * Every implementation gives the same bits: narrow floats compute in float32 and round once to nearest even,
 * nothing is fused, each NaN comes out as the positive quiet one, and the caller's floating-point mode
 * (flush-to-zero, rounding) is set aside for the call.
 */
#pragma once

#include <stddef.h>

enum { RINGLET_OUT, RINGLET_A, RINGLET_B, RINGLET_AUX, RINGLET_OPERANDS };
enum { RINGLET_COEFFICIENTS = 4 };

/* Kernels are numbered from 0 to this count, exclusive. */
int ringlet_kernel_count(void);
const char *ringlet_kernel_name(int code);

/* The bytes that an operand must hold for `count` elements: 0 if the kernel does not use it, SIZE_MAX if
 * the count is too large. `out` and `aux` are written. */
size_t ringlet_operand_bytes(int code, int operand, size_t count);

/* Runs a kernel, checking nothing. Pointers need no alignment, and unused ones may be NULL. `out` may be
 * exactly `a` or `b` if their elements are of its size; no other overlap is allowed. `coefficients` points at
 * RINGLET_COEFFICIENTS values. Safe from any thread. */
void ringlet_run_kernel(int code, void *out, const void *a, const void *b, void *aux, size_t count,
                        const double *coefficients);

enum { RINGLET_LOW_RANK_STEPS = 5 };

/* Runs one of PowerSGD's products, checking nothing. They do not stream. low_rank.py numbers them. */
void ringlet_run_low_rank(int step, float *matrix, float *left, float *right, size_t rows, size_t columns,
                          size_t rank);

/* Chooses "avx2", "neon" or "scalar" (NULL: the best that this processor runs). Returns the name now in use,
 * or NULL, with nothing changed, if the one asked for cannot run here. */
const char *ringlet_select_kernels(const char *implementation);
