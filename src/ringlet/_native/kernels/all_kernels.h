/* Compiles every kernel for the including file's instruction set, into the table that it names KERNEL_TABLE.
 */
#include "reductions.h"
/* These build on the reductions and conversions. */
#include "packing.h"
#include "selection.h"
#include "sparse.h"
#include "low_rank.h"

#define FUNCTION(name, out, a, b, aux) name,
const kernel_table KERNEL_TABLE = {
    .streaming = {CATALOGUE(FUNCTION)},
    .low_rank = {find_left, find_right, expand, subtract, orthonormalize},
};
