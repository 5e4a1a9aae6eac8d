/* The Python face of the C executor: turns arguments into an `Executor` and a `Job`. */
#include "executor.h"

#include <sys/mman.h>

#include "kernels.h"

static const char CAPSULE[] = "ringlet.executor";
static PyObject *lane_names[LANES];

static void destroy(PyObject *capsule) {
    Executor *executor = PyCapsule_GetPointer(capsule, CAPSULE);
    for (int64_t rank = 0; rank < executor->size; rank++) link_release(&executor->links[rank]);
    if (executor->scratch != MAP_FAILED) munmap(executor->scratch, LANES * sizeof(Scratch));
    PyBuffer_Release(&executor->counters);
    Py_XDECREF(executor->link_broken);
    Py_XDECREF(executor->signature_differs);
    PyMem_Free(executor->links);
    PyMem_Free(executor);
}

static PyObject *new_executor(PyObject *Py_UNUSED(module), PyObject *args) {
    Executor *executor = PyMem_Calloc(1, sizeof *executor);
    if (executor == NULL) return PyErr_NoMemory();
    executor->scratch = MAP_FAILED;
    PyObject *capsule = PyCapsule_New(executor, CAPSULE, destroy);
    if (capsule == NULL) {
        PyMem_Free(executor);
        return NULL;
    }
    PyObject *link_broken, *signature_differs;
    if (!PyArg_ParseTuple(args, "w*pOO", &executor->counters, &executor->encrypt, &link_broken, &signature_differs))
        goto failed;
    executor->link_broken = Py_NewRef(link_broken);
    executor->signature_differs = Py_NewRef(signature_differs);
    int64_t size = (executor->counters.len / (Py_ssize_t)sizeof(int64_t) - TRAFFIC) / 2;
    if (size < 1) {
        PyErr_SetString(PyExc_ValueError, "an executor needs a member's counters");
        goto failed;
    }
    /* Mapped, so that only the pages in use are ever resident. */
    executor->scratch = mmap(NULL, LANES * sizeof(Scratch), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    executor->links = PyMem_Calloc((size_t)size, sizeof(Link));
    if (executor->scratch == MAP_FAILED || executor->links == NULL) {
        PyErr_NoMemory();
        goto failed;
    }
    executor->size = size;
    return capsule;
failed:
    Py_DECREF(capsule);
    return NULL;
}

static PyObject *add_link(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *session;
    int rank;
    if (!PyArg_ParseTuple(args, "OiO:add_link", &capsule, &rank, &session)) return NULL;
    Executor *executor = PyCapsule_GetPointer(capsule, CAPSULE);
    if (executor == NULL) return NULL;
    if (rank < 0 || rank >= executor->size || executor->links[rank].kind)
        return PyErr_Format(PyExc_ValueError, "rank %d is out of range, or has a link already", rank);
    return link_open(&executor->links[rank], session, executor->encrypt) < 0 ? NULL : Py_NewRef(Py_None);
}

static int read_bytes(PyObject *bytes, const char **start, size_t *count, size_t item_size) {
    Py_ssize_t length;
    if (bytes == NULL || PyBytes_AsStringAndSize(bytes, (char **)start, &length) < 0) return -1;
    *count = (size_t)length / item_size;
    return 0;
}

static int borrow_buffers(Job *job, PyObject *buffers) {
    Py_ssize_t count = PyList_Size(buffers);
    if (count < 0) return -1;
    if ((job->buffers = PyMem_Malloc((size_t)count * sizeof(Py_buffer))) == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++, job->buffer_count++)
        if (PyObject_GetBuffer(PyList_GetItem(buffers, i), &job->buffers[i], PyBUF_SIMPLE) < 0) return -1;
    return 0;
}

static PyObject *run_plan(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    enum { EXECUTOR, CHECK, PLAN, COEFFICIENTS, BUFFERS, INPUTS, NUMBER, SIGNATURE, FLAGS, FIRST, ARGUMENTS };
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "run_plan takes %d arguments", (int)ARGUMENTS);
    Job job = {.executor = PyCapsule_GetPointer(args[EXECUTOR], CAPSULE), .check = args[CHECK]};
    if (job.executor == NULL) return NULL;
    job.number = PyLong_AsUnsignedLongLongMask(args[NUMBER]);
    job.signature = PyLong_AsUnsignedLongLongMask(args[SIGNATURE]);
    unsigned long long flags = PyLong_AsUnsignedLongLongMask(args[FLAGS]);
    job.flags = (uint32_t)flags;
    job.unheard = args[FIRST] == Py_True;
    if (PyErr_Occurred()) return NULL;
    if (job.flags != flags) return PyErr_Format(PyExc_ValueError, "flags must fit in 32 bits");
    if (job.executor->running) return PyErr_Format(PyExc_RuntimeError, "an executor runs one plan at a time");
    job.executor->running = 1;

    PyObject *lanes[LANES] = {NULL, NULL};
    int failed = read_bytes(args[COEFFICIENTS], &job.coefficients, &job.rows, RINGLET_COEFFICIENTS * sizeof(double));
    for (int lane = 0; lane < LANES && !failed; lane++) {
        lanes[lane] = PyObject_GetAttr(args[PLAN], lane_names[lane]);
        failed = read_bytes(lanes[lane], &job.instructions[lane], &job.lengths[lane], sizeof(Instruction));
    }
    failed = failed || leaves_borrow(&job.input, args[INPUTS], 0) || borrow_buffers(&job, args[BUFFERS]) ||
             executor_run(&job);

    job.executor->running = 0;
    for (size_t i = 0; i < job.buffer_count; i++) PyBuffer_Release(&job.buffers[i]);
    PyMem_Free(job.buffers);
    leaves_release(&job.input);
    for (int lane = 0; lane < LANES; lane++) Py_XDECREF(lanes[lane]);
    return failed ? NULL : PyLong_FromUnsignedLong(job.flags);
}

#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef methods[] = {
    {"new_executor", new_executor, METH_VARARGS, "Makes the state of one epoch's executor."},
    {"add_link", add_link, METH_VARARGS, "Gives an executor the link to a rank."},
    {"run_plan", FAST(run_plan), "Runs a plan, and returns the OR of the flags seen."},
    {"scatter", FAST(leaves_scatter), "Fills arrays of any strides from a flat buffer: all of them, or none."},
    {"all_finite", FAST(leaves_all_finite), "Whether arrays of any strides hold no NaN and no infinity."},
    {NULL, NULL, 0, NULL},
};

int ringlet_add_executor(PyObject *module) {
    lane_names[OUTBOUND] = PyUnicode_InternFromString("outbound");
    lane_names[INBOUND] = PyUnicode_InternFromString("inbound");
    if (lane_names[OUTBOUND] == NULL || lane_names[INBOUND] == NULL) return -1;
    return PyModule_AddFunctions(module, methods);
}
