/* Runs the kernel calls that arrive on standard input, with flush-to-zero on, and prints what they wrote.
 *
 * A call is eight 64-bit numbers, then its operands: the code (-1 - step for a low-rank product), the count
 * or the rows, the columns, the rank, and the four lengths. A product takes its matrix as out, right as a,
 * left as aux. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

int main(int argc, char **argv) {
    const double coefficients[RINGLET_COEFFICIENTS] = {0.3, 0.7, 3.0, 0.0};
    const uint64_t flush_to_zero = 1 << 24;
    if (argc != 2 || ringlet_select_kernels(argv[1]) == NULL) return 2;
    __asm__ volatile("msr fpcr, %0" ::"r"(flush_to_zero));

    for (int64_t call[8]; fread(call, sizeof call, 1, stdin) == 1;) {
        const int64_t *lengths = call + 4;
        void *operands[RINGLET_OPERANDS];
        for (int i = 0; i < RINGLET_OPERANDS; i++) {
            operands[i] = malloc(lengths[i] + 1);
            if (fread(operands[i], 1, lengths[i], stdin) != (size_t)lengths[i]) return 3;
        }
        if (call[0] >= 0)
            ringlet_run_kernel(call[0], operands[0], operands[1], operands[2], operands[3], call[1],
                               coefficients);
        else
            ringlet_run_low_rank(-1 - call[0], operands[0], operands[3], operands[1], call[1], call[2],
                                 call[3]);
        fwrite(operands[0], 1, lengths[0], stdout);
        fwrite(operands[3], 1, lengths[3], stdout);
        for (int i = 0; i < RINGLET_OPERANDS; i++) free(operands[i]);
    }
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode == flush_to_zero ? 0 : 4;
}
