/* Chooses the instruction set, and runs its kernels in the standard floating-point mode. */
#include <string.h>

#include "catalogue.h"
#include "float_mode.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define DESCRIPTION(name, out, a, b, aux) {#name, {out, a, b, aux}},
static const struct {
    const char *name;
    int sizes[RINGLET_OPERANDS];
} descriptions[] = {CATALOGUE(DESCRIPTION)};

static const kernel_table *selected = &ringlet_scalar_kernels;

int ringlet_kernel_count(void) { return KERNEL_COUNT; }

const char *ringlet_kernel_name(int code) { return descriptions[code].name; }

size_t ringlet_operand_bytes(int code, int operand, size_t count) {
    int size = descriptions[code].sizes[operand];
    if (size != 0 && count > SIZE_MAX / 8) return SIZE_MAX;
    switch (size) {
        case INT8_BLOCKS: return count + (count + BLOCK - 1) / BLOCK * 4;
        case INT4_BLOCKS: return int4_bytes(count);
        case SPARSE_FORM: return count == 0 ? 0 : count <= TILE ? sparse_bytes(count) : SIZE_MAX;
        case ONE_BYTE: return 1;
        case ONE_TILE: return count <= TILE ? TILE * 4 : SIZE_MAX;
        case ONE_SPAN: return count <= SPAN ? SPAN * 4 : SIZE_MAX;
        default: return count * (size_t)size;
    }
}

void ringlet_run_kernel(int code, void *out, const void *a, const void *b, void *aux, size_t count,
                        const double *coefficients) {
    float_mode callers = enter_standard_mode();
    selected->streaming[code](out, a, b, aux, count, coefficients);
    restore_mode(callers);
}

void ringlet_run_low_rank(int step, float *matrix, float *left, float *right, size_t rows, size_t columns,
                          size_t rank) {
    float_mode callers = enter_standard_mode();
    selected->low_rank[step](matrix, left, right, rows, columns, rank);
    restore_mode(callers);
}

#if defined(__x86_64__)
static int has_avx2_and_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    const unsigned needed = bit_OSXSAVE | bit_AVX | bit_F16C;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & needed) != needed) return 0;
    /* The operating system must save the wide registers too. */
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & 6) == 6 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_AVX2);
}
#endif

static const char *offer(const char *name, const kernel_table *table, const char *wanted) {
    if (wanted != NULL && strcmp(wanted, name) != 0) return NULL;
    selected = table;
    return name;
}

const char *ringlet_select_kernels(const char *implementation) {
    const char *chosen = NULL;
#if defined(__x86_64__)
    if (has_avx2_and_f16c()) chosen = offer("avx2", &ringlet_avx2_kernels, implementation);
#elif defined(__aarch64__)
    chosen = offer("neon", &ringlet_neon_kernels, implementation);
#endif
    return chosen != NULL ? chosen : offer("scalar", &ringlet_scalar_kernels, implementation);
}
