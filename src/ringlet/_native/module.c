/* The Python face of the kernels: checks buffers, then lets go of the GIL. */
#include <Python.h>
#include <stdint.h>

#include "kernels.h"

int ringlet_add_executor(PyObject *module);
int ringlet_add_message_link(PyObject *module);

/* Below this, waiting to get the GIL back would cost more than the arithmetic. */
enum { ELEMENTS_WORTH_RELEASING = 8192 };

static const char *const operand_names[RINGLET_OPERANDS] = {"out", "a", "b", "aux"};

static int is_written(int operand) { return operand == RINGLET_OUT || operand == RINGLET_AUX; }

static int check_call(int code, Py_ssize_t count) {
    if (code < 0 || code >= ringlet_kernel_count())
        PyErr_Format(PyExc_ValueError, "there is no kernel %d", code);
    else if (count < 0)
        PyErr_Format(PyExc_ValueError, "count is %zd, and cannot be negative", count);
    else
        return 0;
    return -1;
}

static int read_coefficients(PyObject *sequence, double *values) {
    Py_ssize_t length = sequence == NULL ? 0 : PySequence_Size(sequence);
    if (length > RINGLET_COEFFICIENTS)
        PyErr_Format(PyExc_ValueError, "a kernel takes at most %d coefficients", (int)RINGLET_COEFFICIENTS);
    for (Py_ssize_t i = 0; i < length && !PyErr_Occurred(); i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        if (item != NULL) values[i] = PyFloat_AsDouble(item);
        Py_XDECREF(item);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static int borrow(int code, int operand, PyObject *object, size_t needed, Py_buffer *view) {
    if (needed == 0) return 0;
    int flags = is_written(operand) ? PyBUF_WRITABLE : PyBUF_SIMPLE;
    if (object != Py_None && PyObject_GetBuffer(object, view, flags) < 0) return -1;
    if ((size_t)view->len >= needed) return 0;
    PyErr_Format(PyExc_ValueError, "%s needs %zu bytes in %s, which has %zd", ringlet_kernel_name(code),
                 needed, operand_names[operand], view->len);
    return -1;
}

static int check_overlap(int code, const Py_buffer *views, const size_t *needed) {
    for (int i = 0; i < RINGLET_OPERANDS; i++)
        for (int j = i + 1; j < RINGLET_OPERANDS; j++) {
            uintptr_t first = (uintptr_t)views[i].buf, second = (uintptr_t)views[j].buf;
            if (first >= second + needed[j] || second >= first + needed[i]) continue;
            int writers = is_written(i) + is_written(j);
            if (writers == 0 || (writers == 1 && first == second && needed[i] == needed[j])) continue;
            PyErr_Format(PyExc_ValueError, "%s was given %s and %s that overlap", ringlet_kernel_name(code),
                         operand_names[i], operand_names[j]);
            return -1;
        }
    return 0;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args) {
    int code;
    Py_ssize_t count;
    PyObject *objects[RINGLET_OPERANDS], *sequence = NULL;
    double coefficients[RINGLET_COEFFICIENTS] = {0};
    if (!PyArg_ParseTuple(args, "iOOOOn|O:run", &code, &objects[0], &objects[1], &objects[2], &objects[3],
                          &count, &sequence) ||
        check_call(code, count) < 0 || read_coefficients(sequence, coefficients) < 0)
        return NULL;

    Py_buffer views[RINGLET_OPERANDS] = {{0}};
    size_t needed[RINGLET_OPERANDS];
    int failed = 0;
    for (int i = 0; i < RINGLET_OPERANDS && !failed; i++) {
        needed[i] = ringlet_operand_bytes(code, i, (size_t)count);
        failed = borrow(code, i, objects[i], needed[i], &views[i]);
    }
    failed = failed || check_overlap(code, views, needed);
    if (!failed) {
        PyThreadState *thread = count >= ELEMENTS_WORTH_RELEASING ? PyEval_SaveThread() : NULL;
        ringlet_run_kernel(code, views[0].buf, views[1].buf, views[2].buf, views[3].buf, (size_t)count,
                           coefficients);
        if (thread != NULL) PyEval_RestoreThread(thread);
    }
    for (int i = 0; i < RINGLET_OPERANDS; i++) PyBuffer_Release(&views[i]);
    return failed ? NULL : Py_NewRef(Py_None);
}

static int check_floats(const char *name, const Py_buffer *view, Py_ssize_t height, Py_ssize_t width) {
    if (width == 0 || (height <= view->len / 4 / width && (uintptr_t)view->buf % 4 == 0)) return 0;
    PyErr_Format(PyExc_ValueError, "%s must hold %zd x %zd aligned float32 values", name, height, width);
    return -1;
}

static PyObject *low_rank(PyObject *Py_UNUSED(module), PyObject *args) {
    int step;
    Py_buffer matrix, left, right;
    Py_ssize_t rows, columns, rank;
    if (!PyArg_ParseTuple(args, "iw*w*w*nnn:low_rank", &step, &matrix, &left, &right, &rows, &columns, &rank))
        return NULL;
    if (step < 0 || step >= RINGLET_LOW_RANK_STEPS || rows < 1 || columns < 0 || rank < 1)
        PyErr_SetString(PyExc_ValueError, "no such step or shape");
    else if (check_floats("matrix", &matrix, rows, columns) == 0 &&
             check_floats("left", &left, rank, rows) == 0 &&
             check_floats("right", &right, rank, columns) == 0) {
        PyThreadState *thread =
            rows * (columns + rank) >= ELEMENTS_WORTH_RELEASING ? PyEval_SaveThread() : NULL;
        ringlet_run_low_rank(step, matrix.buf, left.buf, right.buf, (size_t)rows, (size_t)columns,
                             (size_t)rank);
        if (thread != NULL) PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&matrix);
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    PyObject *list = PyList_New(ringlet_kernel_count());
    for (int code = 0; list != NULL && code < ringlet_kernel_count(); code++) {
        PyObject *name = PyUnicode_FromString(ringlet_kernel_name(code));
        if (name == NULL || PyList_SetItem(list, code, name) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *select_kernels(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *wanted;
    if (!PyArg_ParseTuple(args, "z:select", &wanted)) return NULL;
    return Py_BuildValue("z", ringlet_select_kernels(wanted));
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "Runs a kernel. Raises ValueError if a buffer is too short, or two overlap."},
    {"low_rank", low_rank, METH_VARARGS,
     "Runs a product of PowerSGD. Raises ValueError if a buffer is too short."},
    {"names", names, METH_NOARGS, "The kernels' names, by number."},
    {"select", select_kernels, METH_VARARGS,
     "Chooses an instruction set. Returns its name, or None if it cannot run."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ringlet._native.extension",
                                        .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit_extension(void) {
    ringlet_select_kernels(NULL);
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && ringlet_add_executor(module) < 0) Py_CLEAR(module);
    if (module != NULL && ringlet_add_message_link(module) < 0) Py_CLEAR(module);
    return module;
}
