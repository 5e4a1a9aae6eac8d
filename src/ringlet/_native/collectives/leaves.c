#include "leaves.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

/* Below this, waiting to get the GIL back could cost more than the copy. */
enum { BYTES_WORTH_RELEASING = 1 << 18 };
/* A result of this size and its copy do not stay in any cache. */
enum { LARGER_THAN_CACHE = 12 << 20 };

typedef enum { GATHER, SCATTER } Direction;

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static int borrow_leaf(Leaf *leaf, PyObject *arrays, Py_ssize_t index, int writable) {
    Py_buffer *view = &leaf->view;
    PyObject *array = PySequence_GetItem(arrays, index);
    /* No format is asked for, so NumPy also lends the types that it could not describe, such as dates. */
    int failed = array == NULL || PyObject_GetBuffer(array, view, writable ? PyBUF_STRIDED : PyBUF_STRIDES) < 0;
    Py_XDECREF(array);
    if (failed) return -1;
    leaf->run = (size_t)view->itemsize;
    for (leaf->axes = view->ndim; leaf->axes > 0; leaf->axes--) {
        Py_ssize_t length = view->shape[leaf->axes - 1];
        if (length != 1 && view->strides[leaf->axes - 1] != (Py_ssize_t)leaf->run) break;
        leaf->run *= (size_t)length;
    }
    return 0;
}

int leaves_borrow(Leaves *leaves, PyObject *arrays, int writable) {
    *leaves = (Leaves){0};
    Py_ssize_t count = PySequence_Size(arrays);
    if (count <= 0) return (int)count;
    leaves->leaves = PyMem_Malloc((size_t)count * sizeof(Leaf));
    if (leaves->leaves == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        Leaf *leaf = &leaves->leaves[leaves->count];
        Py_buffer *view = &leaf->view;
        if (borrow_leaf(leaf, arrays, i, writable) < 0) return -1;
        if (view->len == 0) {
            PyBuffer_Release(view);
            continue;
        }
        leaf->start = leaves->nbytes;
        leaves->nbytes += (size_t)view->len;
        leaves->count++;
    }
    return 0;
}

void leaves_release(Leaves *leaves) {
    for (size_t i = 0; i < leaves->count; i++) PyBuffer_Release(&leaves->leaves[i].view);
    PyMem_Free(leaves->leaves);
}

static const Leaf *leaf_at(const Leaves *leaves, size_t start) {
    size_t low = 0, high = leaves->count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (leaves->leaves[middle].start <= start)
            low = middle;
        else
            high = middle;
    }
    return &leaves->leaves[low];
}

static char *run_address(const Leaf *leaf, size_t index) {
    char *address = leaf->view.buf;
    for (int axis = leaf->axes - 1; axis >= 0; axis--) {
        size_t length = (size_t)leaf->view.shape[axis];
        address += (Py_ssize_t)(index % length) * leaf->view.strides[axis];
        index /= length;
    }
    return address;
}

static inline void copy_each(char *to, Py_ssize_t to_step, const char *from, Py_ssize_t from_step, size_t count,
                             size_t size) {
    for (Py_ssize_t i = 0; i < (Py_ssize_t)count; i++) memcpy(to + i * to_step, from + i * from_step, size);
}

static void copy_runs(char *to, Py_ssize_t to_step, const char *from, Py_ssize_t from_step, size_t count,
                      size_t size) {
    switch (size) { /* a constant size turns each memcpy into one move */
    case 1: copy_each(to, to_step, from, from_step, count, 1); break;
    case 2: copy_each(to, to_step, from, from_step, count, 2); break;
    case 4: copy_each(to, to_step, from, from_step, count, 4); break;
    case 8: copy_each(to, to_step, from, from_step, count, 8); break;
    default: copy_each(to, to_step, from, from_step, count, size);
    }
}

static void copy_leaf(const Leaf *leaf, size_t start, size_t nbytes, char *flat, Direction direction) {
    while (nbytes > 0) {
        size_t index = start / leaf->run, within = start % leaf->run;
        size_t size = smaller(leaf->run - within, nbytes), count = 1;
        char *address = run_address(leaf, index) + within;
        Py_ssize_t stride = 0;
        if (size == leaf->run && leaf->axes > 0) {
            size_t row = (size_t)leaf->view.shape[leaf->axes - 1];
            count = smaller(row - index % row, nbytes / size);
            stride = leaf->view.strides[leaf->axes - 1];
        }
        if (direction == GATHER)
            copy_runs(flat, (Py_ssize_t)size, address, stride, count, size);
        else
            copy_runs(address, stride, flat, (Py_ssize_t)size, count, size);
        start += count * size;
        flat += count * size;
        nbytes -= count * size;
    }
}

const char *leaves_find(const Leaves *leaves, size_t start, size_t nbytes) {
    const Leaf *leaf = leaf_at(leaves, start);
    size_t within = (start - leaf->start) % leaf->run;
    return within + nbytes <= leaf->run ? run_address(leaf, (start - leaf->start) / leaf->run) + within : NULL;
}

void leaves_gather(const Leaves *leaves, size_t start, size_t nbytes, char *out) {
    for (const Leaf *leaf = leaf_at(leaves, start); nbytes > 0; leaf++) {
        size_t size = smaller(leaf->start + (size_t)leaf->view.len - start, nbytes);
        copy_leaf(leaf, start - leaf->start, size, out, GATHER);
        start += size;
        out += size;
        nbytes -= size;
    }
}

/* memcpy. With `bypass_cache`, the destination is not read first. */
static void copy_run(char *to, const char *from, size_t nbytes, int bypass_cache) {
    size_t done = 0;
#if defined(__x86_64__) /* ARM's cores notice a long run of stores by themselves. */
    if (bypass_cache && nbytes >= 4096) {
        memcpy(to, from, done = -(uintptr_t)to % 64);
        for (; done + 64 <= nbytes; done += 64)
            for (size_t at = done; at < done + 64; at += 16)
                _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
        _mm_sfence();
    }
#endif
    memcpy(to + done, from + done, nbytes - done);
}

/* Everything that can fail comes before the first write, and no signal handler runs until the last. */
PyObject *leaves_scatter(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "scatter takes a buffer and a list of arrays");
    Py_buffer flat;
    Leaves targets;
    if (PyObject_GetBuffer(args[0], &flat, PyBUF_SIMPLE) < 0) return NULL;
    int failed = leaves_borrow(&targets, args[1], 1) < 0;
    if (!failed && targets.nbytes > (size_t)flat.len) {
        PyErr_Format(PyExc_ValueError, "the result has %zd bytes, but the arrays hold %zu", flat.len, targets.nbytes);
        failed = 1;
    }
    if (!failed) {
        PyThreadState *thread = targets.nbytes >= BYTES_WORTH_RELEASING ? PyEval_SaveThread() : NULL;
        /* One leaf after the other: where two overlap, every member must end with the same one's values. */
        for (size_t i = 0; i < targets.count; i++) {
            const Leaf *leaf = &targets.leaves[i];
            char *values = (char *)flat.buf + leaf->start;
            if (leaf->axes == 0)
                copy_run(leaf->view.buf, values, (size_t)leaf->view.len, targets.nbytes >= LARGER_THAN_CACHE);
            else
                copy_leaf(leaf, 0, (size_t)leaf->view.len, values, SCATTER);
        }
        if (thread != NULL) PyEval_RestoreThread(thread);
    }
    leaves_release(&targets);
    PyBuffer_Release(&flat);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Adding one to an exponent of all ones carries into the sign bit, whatever the width of the floats. */
static int is_finite(const Leaf *leaf, uint64_t exponents) {
    uint64_t ones = exponents & ~(exponents << 1), signs = (exponents << 1) & ~exponents, seen = 0;
    for (size_t index = 0; index * leaf->run < (size_t)leaf->view.len; index++) {
        const char *bytes = run_address(leaf, index);
        size_t whole = leaf->run & ~(size_t)7;
        for (size_t at = 0; at < whole; at += 8) {
            uint64_t word;
            memcpy(&word, bytes + at, 8);
            seen |= (word & exponents) + ones;
        }
        uint64_t rest = 0;
        memcpy(&rest, bytes + whole, leaf->run - whole);
        seen |= (rest & exponents) + ones;
    }
    return !(seen & signs);
}

PyObject *leaves_all_finite(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "all_finite takes a list of arrays and their masks");
    char *masks;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(args[1], &masks, &length) < 0) return NULL;
    int finite = 1;
    for (Py_ssize_t i = 0; finite && i < length / 8; i++) {
        uint64_t exponents;
        memcpy(&exponents, masks + 8 * i, 8);
        if (exponents == 0) continue;
        Leaf leaf;
        if (borrow_leaf(&leaf, args[0], i, 0) < 0) return NULL;
        PyThreadState *thread = leaf.view.len >= 16 * BYTES_WORTH_RELEASING ? PyEval_SaveThread() : NULL;
        finite = is_finite(&leaf, exponents);
        if (thread != NULL) PyEval_RestoreThread(thread);
        PyBuffer_Release(&leaf.view);
    }
    return PyBool_FromLong(finite);
}
