/* The caller's arrays, whatever their strides, seen as one run of bytes in C order. */
#pragma once

#include <Python.h>

typedef struct {
    Py_buffer view;
    size_t start; /* in the concatenation */
    size_t run;   /* bytes that lie together in memory */
    int axes;     /* leading axes that step from run to run; 0 if the leaf is contiguous */
} Leaf;

typedef struct {
    Leaf *leaves; /* none is empty */
    size_t count;
    size_t nbytes;
} Leaves;

/* These two need the GIL. Release even after a failure to borrow, which returns -1 with an exception set. */
int leaves_borrow(Leaves *leaves, PyObject *arrays, int writable);
void leaves_release(Leaves *leaves);

/* For these, the range must be within the leaves and not empty. `leaves_find` gives NULL unless the range is
 * contiguous in memory. */
const char *leaves_find(const Leaves *leaves, size_t start, size_t nbytes);
void leaves_gather(const Leaves *leaves, size_t start, size_t nbytes, char *out);

/* scatter(flat, targets) */
PyObject *leaves_scatter(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* all_finite(arrays, masks). `masks` has 64 bits for each array: the exponent bits of 8 of its bytes, or none. */
PyObject *leaves_all_finite(PyObject *module, PyObject *const *args, Py_ssize_t count);
