/* Compiles every kernel for the including file's instruction set, into the table that it names KERNEL_TABLE. */
#include "reductions.h"

#define FUNCTION(name, out, a, b, aux) name,
const kernel KERNEL_TABLE[] = {CATALOGUE(FUNCTION)};
