/* Runs the two lanes of a plan by turns. The GIL is taken only to call `check` and to get a new key. */
#include "lane.h"

#include <errno.h>
#include <string.h>
#include <time.h>

enum { MILLISECOND = 1000000, CHECK_INTERVAL = 50 * MILLISECOND, SPIN_TIME = 100000, MAX_SPIN_PENALTY = 63 };

typedef struct {
    Lane lanes[LANES];
    Outcome outcomes[LANES]; /* of each lane's last turn */
    Job *job;
    Executor *executor;
    PyThreadState *thread;
} Run;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* Sleeps on the lanes' links, and returns whether a signal ended that. A trickling record is read in large pieces:
 * waking for each packet would take the processor from the training that the transfer is meant to hide behind. */
static int sleep_on_links(Run *run, int64_t nanoseconds) {
    struct pollfd wakers[LANES];
    Link *links[LANES] = {NULL, NULL};
    size_t wanted[LANES];
    nfds_t count = 0;
    int needed = 1;
    for (int side = 0; side < LANES; side++) {
        const Lane *lane = &run->lanes[side];
        if (lane->blocked < 0) continue;
        Link *link = links[side] = &run->executor->links[lane->blocked];
        struct pollfd waker;
        wanted[side] = lane->trickling ? lane->size - lane->moved : 1;
        needed &= link->kind->begin_sleep(link, side, wanted[side], &waker);
        /* macOS reports only one of two entries for the same descriptor. */
        if (count == 0 || wakers[0].fd != waker.fd) wakers[count++] = waker;
        wakers[count - 1].events |= waker.events;
    }
    int milliseconds = nanoseconds > 0 ? (int)(nanoseconds / MILLISECOND) + 1 : 0;
    int interrupted = needed && poll(wakers, count, milliseconds) < 0 && errno == EINTR;
    for (int side = 0; side < LANES; side++)
        if (links[side] != NULL) links[side]->kind->end_sleep(links[side], side, wanted[side]);
    return interrupted;
}

static size_t progress(const Lane *lane) { return lane->done + lane->bytes; }

/* Beside a busy Python thread the GIL takes milliseconds to get, and the links idle meanwhile. So while bytes
 * move, `check` is put off until that wait is a small share of the time. */
static int64_t check_deadline(const Executor *executor, int64_t checked, int64_t last_moved) {
    enum { SHARE = 50, LONGEST = 5 * CHECK_INTERVAL };
    int64_t put_off = checked + (executor->gil_wait < LONGEST / SHARE ? SHARE * executor->gil_wait : LONGEST);
    if (put_off > last_moved + CHECK_INTERVAL) put_off = last_moved + CHECK_INTERVAL;
    return put_off > checked + CHECK_INTERVAL ? put_off : checked + CHECK_INTERVAL;
}

static int call_check(Run *run, int64_t idle) {
    int64_t reading = run->lanes[INBOUND].blocked, rank = reading >= 0 ? reading : run->lanes[OUTBOUND].blocked;
    PyObject *answer = NULL;
    int64_t asked = now();
    PyEval_RestoreThread(run->thread);
    run->executor->gil_wait = now() - asked;
    if (PyErr_CheckSignals() == 0) answer = PyObject_CallFunction(run->job->check, "id", (int)rank, (double)idle / 1e9);
    int failed = answer == NULL;
    Py_XDECREF(answer);
    run->thread = PyEval_SaveThread();
    return failed ? -1 : 0;
}

/* Spinning saves a wake-up when the peer has a core and a short path. Where it has not, spins are in vain, and each
 * such spin doubles the number of waits that go straight to sleep. */
static int64_t spin_deadline(Executor *executor, int64_t time) {
    if (executor->spin_debt == 0) return time + SPIN_TIME;
    executor->spin_debt--;
    return 0;
}

static void judge_spin(Executor *executor, int paid_off) {
    if (paid_off)
        executor->spin_penalty /= 2;
    else if (executor->spin_penalty < MAX_SPIN_PENALTY)
        executor->spin_penalty = 2 * executor->spin_penalty + 1;
    executor->spin_debt = paid_off ? 0 : executor->spin_penalty;
}

/* Returns whether the lane has failed. One that has ended takes no turn. */
static int take_turn(Run *run, int side) {
    if (run->outcomes[side] == UNFINISHED) run->outcomes[side] = lane_take_turn(run->job, run->lanes, side);
    return run->outcomes[side] > FINISHED;
}

/* Returns 0, or -1 if a lane has failed or `check` has raised. */
static int drive(Run *run) {
    const Lane *outbound = &run->lanes[OUTBOUND], *inbound = &run->lanes[INBOUND];
    int64_t time = now(), last_moved = time, checked = time;
    int64_t spin_until = 0;
    size_t moved = 0;
    for (int waiting = 0;;) {
        size_t before = progress(outbound) + progress(inbound);
        if (take_turn(run, OUTBOUND) || take_turn(run, INBOUND)) return -1;
        int advanced = progress(outbound) + progress(inbound) != before;
        if (advanced && spin_until) judge_spin(run->executor, 1);
        if (run->outcomes[OUTBOUND] == FINISHED && run->outcomes[INBOUND] == FINISHED) return 0;

        int interrupted = 0;
        if (advanced) {
            waiting = 0;
            spin_until = 0;
        } else {
            if (!waiting && !inbound->trickling) spin_until = spin_deadline(run->executor, time);
            waiting = 1;
            run->job->counters[AWAITED] = inbound->blocked;
            if (time >= spin_until) {
                if (spin_until) judge_spin(run->executor, 0);
                spin_until = 0;
                int64_t longest = check_deadline(run->executor, checked, last_moved) - time;
                interrupted = sleep_on_links(run, longest);
            }
        }
        int64_t then = time;
        time = now();
        if (outbound->bytes + inbound->bytes != moved) moved = outbound->bytes + inbound->bytes, last_moved = time;
        if (run->job->unheard && !advanced && inbound->blocked >= 0) run->job->counters[WAITED] += time - then;
        if (interrupted || time >= check_deadline(run->executor, checked, last_moved)) {
            if (call_check(run, time - last_moved) < 0) return -1;
            checked = time;
        }
    }
}

static void raise_failure(const Executor *executor, const Lane *lane, Outcome outcome) {
    int rank = (int)lane->step.target;
    PyObject *error = NULL;
    if (outcome == MISFIT) PyErr_SetString(PyExc_ValueError, "the plan does not fit its buffers");
    if (outcome == SIGNATURE_DIFFERS) error = PyObject_CallFunction(executor->signature_differs, "i", rank);
    if (outcome == LINK_BROKEN) {
        PyObject *reason = PyUnicode_DecodeLocale(lane->reason ? lane->reason : strerror(lane->error), "surrogateescape");
        error = PyObject_CallFunction(executor->link_broken, "iN", rank, reason);
    }
    if (error != NULL) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
}

int executor_run(Job *job) {
    Run run = {.job = job, .executor = job->executor, .lanes = {{.blocked = -1}, {.blocked = -1}}};
    job->counters = job->executor->counters.buf;
    for (int64_t rank = 0; rank < run.executor->size; rank++)
        memset(run.executor->links[rank].positions, 0, sizeof run.executor->links[rank].positions);
    run.thread = PyEval_SaveThread();
    int status = drive(&run);
    job->counters[AWAITED] = -1;
    PyEval_RestoreThread(run.thread);
    for (int side = INBOUND; side >= OUTBOUND && status < 0 && !PyErr_Occurred(); side--)
        raise_failure(run.executor, &run.lanes[side], run.outcomes[side]);
    return status;
}
