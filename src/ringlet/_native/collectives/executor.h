/* The C executor. python_executor.py is its twin, and plan.py explains these layouts. */
#pragma once

#include "link.h"

#include "leaves.h"

enum { SEND, RECEIVE, KERNEL, COPY };
enum { INPUT = 1, RESULT, BUFFER_SHIFT = 48, MAX_GATHER = 4 << 20 };
enum { AWAITED, WAITED, TRAFFIC };

typedef struct {
    int64_t action, after, target, amount;
    int64_t operands[4]; /* out, a, b, aux */
    int64_t row;
} Instruction;

/* A lane's own memory. The padding puts the payload on a cache line. */
typedef struct {
    _Alignas(64) char bounce[MAX_GATHER];
    char padding[64 - HEADER_SIZE];
    char record[HEADER_SIZE + MAX_PAYLOAD + LONGEST_TAG];
} Scratch;

/* What lasts for an epoch. */
typedef struct {
    Py_buffer counters;
    Link *links; /* by rank */
    int64_t size;
    int encrypt, running;
    Scratch *scratch;            /* one for each lane */
    int spin_penalty, spin_debt; /* waits to sleep through after a spin in vain, and how many are left */
    int64_t gil_wait;            /* nanoseconds that the last call of `check` waited for the GIL */
    PyObject *link_broken, *signature_differs;
} Executor;

/* One plan, and all that it works on. */
typedef struct {
    Executor *executor;
    PyObject *check;
    const char *instructions[LANES];
    size_t lengths[LANES];
    const char *coefficients;
    size_t rows;
    Leaves input;
    Py_buffer *buffers; /* RESULT, STAGING, then the extra ones */
    size_t buffer_count;
    uint64_t number, signature;
    uint32_t flags;
    volatile int64_t *counters;
    int unheard; /* no byte of this operation has arrived yet */
} Job;

/* Needs the GIL. Returns 0, or -1 with an exception set. */
int executor_run(Job *job);
