/* Seals, opens and moves the records of messages without the GIL. link.py has the contracts, and the twin.
 *
 * Through shared memory, a note is a record in clear, and content is its bare bytes. */
#include "../collectives/link.h"

#include "../collectives/leaves.h"

#include <errno.h>
#include <string.h>

/* A read for a record of unknown length asks for this much, so a small message takes one system call. */
enum { READ_AHEAD = 16 << 10 };

typedef enum { FAILED = -1, BLOCKED, READY } Outcome;

typedef struct {
    char *bytes;        /* room for two records */
    size_t start, stop; /* those that have yet to be sent, or opened */
} Direction;

typedef struct {
    Direction out, in;
    size_t record_size, burst, room;
    unsigned long long sent;
    int marked; /* the socket's low-water mark is raised */
    Link way;   /* Each call names its socket anew, as that may have been closed. */
    PyObject *bad_record;
    /* Of the call in progress. It failed with an exception set, or else for `reason`, or else with `error`. */
    int error;
    const char *reason;
} MessageLink;

static const char CAPSULE[] = "ringlet.message_link";

static int is_shared(const MessageLink *link) { return link->way.kind == &shared_link; }

static Outcome refuse(MessageLink *link, const char *reason) {
    link->reason = reason;
    return FAILED;
}

/* One call for as much as the link takes or has, which it adds to `*position`. */
static Outcome move(MessageLink *link, int lane, const char *bytes, size_t nbytes, size_t *position) {
    struct iovec part = {(char *)bytes, nbytes};
    ssize_t count = link->way.kind->move(&link->way, lane, &(struct msghdr){.msg_iov = &part, .msg_iovlen = 1});
    if (count == 0) return refuse(link, "the peer closed the connection");
    if (count > 0) {
        *position += (size_t)count;
        link->sent += lane == OUTBOUND ? (size_t)count : 0;
        return READY;
    }
    link->error = errno; /* macOS says ENOBUFS when it is briefly short of packet buffers. */
    return errno == EAGAIN || errno == EINTR || errno == ENOBUFS ? BLOCKED : FAILED;
}

static PyObject *raise_failure(const MessageLink *link) {
    if (PyErr_Occurred()) return NULL;
    if (link->reason != NULL) return PyErr_Format(link->bad_record, "%s", link->reason);
    errno = link->error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static int has_room(const MessageLink *link, size_t length) {
    return link->out.stop + HEADER_SIZE + length + LONGEST_TAG <= link->room;
}

static Outcome seal(MessageLink *link, const char *payload, size_t length) {
    char *record = link->out.bytes + link->out.stop;
    memset(record, 0, HEADER_SIZE);
    store_little(record, length, 4);
    if (is_shared(link))
        memcpy(record + HEADER_SIZE, payload, length);
    else if (cipher_seal(&link->way.ciphers[OUTBOUND], record, payload, length, record + HEADER_SIZE) < 0)
        return refuse(link, "libsodium did not seal a record");
    link->out.stop += HEADER_SIZE + length + link->way.ciphers[OUTBOUND].tag_size;
    return READY;
}

static Outcome seal_content(MessageLink *link, const Leaves *content, size_t *position) {
    size_t length = smaller(content->nbytes - *position, link->record_size);
    char *gathered = link->out.bytes + link->out.stop + HEADER_SIZE;
    const char *in_place = leaves_find(content, *position, length);
    if (in_place == NULL) leaves_gather(content, *position, length, gathered);
    if (is_shared(link)) return move(link, OUTBOUND, in_place ? in_place : gathered, length, position);
    *position += length;
    return seal(link, in_place ? in_place : gathered, length);
}

static Outcome flush(MessageLink *link) {
    Direction *out = &link->out;
    while (out->start < out->stop) {
        Outcome outcome = move(link, OUTBOUND, out->bytes + out->start, out->stop - out->start, &out->start);
        if (outcome != READY) return outcome;
    }
    out->start = out->stop = 0;
    return READY;
}

/* A note and the first of the content leave together. */
static Outcome write_records(MessageLink *link, const char *note, size_t length, const Leaves *content,
                             size_t *position) {
    if (note != NULL && (length > link->record_size || !has_room(link, length)))
        return refuse(link, "a note is too long, or the peer reads none");
    Outcome outcome = note != NULL ? seal(link, note, length) : READY;
    if (outcome == READY && (note == NULL || is_shared(link))) outcome = flush(link);
    for (size_t stop = smaller(content->nbytes, *position + link->burst); outcome == READY;) {
        if (*position < stop && has_room(link, link->record_size)) outcome = seal_content(link, content, position);
        if (outcome == READY) outcome = flush(link);
        if (*position >= stop) break;
    }
    return outcome;
}

/* While the mark is raised, `poll` does not wake for every packet, and leaves the core to the training. */
static void set_low_water(MessageLink *link, size_t nbytes) {
    int mark = (int)smaller(nbytes, HIGHEST_MARK);
    setsockopt(link->way.sockets[0], SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
    link->marked = mark > 1;
}

/* READY once a whole record lies at `in.start`, with the length of its payload. */
static Outcome fetch(MessageLink *link, size_t *length) {
    Direction *in = &link->in;
    if (link->marked) set_low_water(link, 1); /* On macOS the mark would hold back reads as well. */
    for (size_t last_read = TRICKLE;;) {
        size_t have = in->stop - in->start, missing = 0;
        if (have >= HEADER_SIZE) {
            *length = (size_t)load_little(in->bytes + in->start, 4);
            if (*length > link->record_size) return refuse(link, "a record's length is over the limit");
            size_t size = HEADER_SIZE + *length + link->way.ciphers[INBOUND].tag_size;
            if (have >= size) return READY;
            missing = size - have;
        }
        if (in->start > 0) memmove(in->bytes, in->bytes + in->start, have);
        in->start = 0;
        in->stop = have;
        size_t wanted = missing ? missing + HEADER_SIZE : READ_AHEAD;
        if (is_shared(link)) wanted = missing ? missing : HEADER_SIZE - have;
        Outcome outcome = move(link, INBOUND, in->bytes + have, wanted, &in->stop);
        if (outcome == BLOCKED && last_read < TRICKLE && missing >= TRICKLE) set_low_water(link, missing);
        if (outcome != READY) return outcome;
        last_read = in->stop - have;
    }
}

/* A NULL `out` opens the record where it lies. */
static Outcome open_record(MessageLink *link, size_t length, char *out) {
    char *record = link->in.bytes + link->in.start, *sealed = record + HEADER_SIZE;
    if (!is_shared(link) && cipher_open(&link->way.ciphers[INBOUND], record, sealed, length, out ? out : sealed) < 0)
        return refuse(link, "a record failed authentication: it was changed or replayed on the way");
    link->in.start += HEADER_SIZE + length + link->way.ciphers[INBOUND].tag_size;
    return READY;
}

static Outcome read_records(MessageLink *link, char *out, size_t nbytes, size_t *position) {
    if (is_shared(link) && *position < nbytes)
        return move(link, INBOUND, out + *position, nbytes - *position, position);
    for (size_t length, stop = smaller(nbytes, *position + link->burst); *position < stop; *position += length) {
        Outcome outcome = fetch(link, &length);
        if (outcome != READY) return outcome;
        if (length == 0 || length > nbytes - *position) return refuse(link, "a record does not fit its message");
        if (open_record(link, length, out + *position) == FAILED) return FAILED;
    }
    return READY;
}

static int as_link(PyObject *capsule, MessageLink **link) {
    if ((*link = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL) (*link)->reason = NULL;
    return *link != NULL;
}

static PyObject *link_write(PyObject *Py_UNUSED(module), PyObject *args) {
    MessageLink *link;
    int fd;
    const char *note;
    Py_ssize_t length, start;
    PyObject *arrays;
    if (!PyArg_ParseTuple(args, "O&iz#On:link_write", as_link, &link, &fd, &note, &length, &arrays, &start))
        return NULL;
    Leaves content;
    size_t position = (size_t)start;
    Outcome outcome = FAILED;
    if (leaves_borrow(&content, arrays, 0) == 0) {
        link->way.sockets[0] = fd;
        PyThreadState *thread = PyEval_SaveThread();
        outcome = write_records(link, note, (size_t)length, &content, &position);
        PyEval_RestoreThread(thread);
    }
    leaves_release(&content);
    if (outcome == FAILED) return raise_failure(link);
    return Py_BuildValue("nnK", (Py_ssize_t)position, (Py_ssize_t)(link->out.stop - link->out.start), link->sent);
}

static PyObject *link_read_note(PyObject *Py_UNUSED(module), PyObject *args) {
    MessageLink *link;
    int fd;
    if (!PyArg_ParseTuple(args, "O&i:link_read_note", as_link, &link, &fd)) return NULL;
    size_t length;
    link->way.sockets[0] = fd;
    PyThreadState *thread = PyEval_SaveThread();
    Outcome outcome = fetch(link, &length);
    const char *note = link->in.bytes + link->in.start + HEADER_SIZE;
    if (outcome == READY) outcome = open_record(link, length, NULL);
    PyEval_RestoreThread(thread);
    if (outcome == FAILED) return raise_failure(link);
    return outcome == READY ? PyBytes_FromStringAndSize(note, (Py_ssize_t)length) : Py_NewRef(Py_None);
}

static PyObject *link_read(PyObject *Py_UNUSED(module), PyObject *args) {
    MessageLink *link;
    int fd;
    Py_buffer out;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "O&iw*n:link_read", as_link, &link, &fd, &out, &start)) return NULL;
    size_t position = (size_t)start;
    link->way.sockets[0] = fd;
    PyThreadState *thread = PyEval_SaveThread();
    Outcome outcome = read_records(link, out.buf, (size_t)out.len, &position);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&out);
    return outcome == FAILED ? raise_failure(link) : PyLong_FromSize_t(position);
}

/* Returns whether a lane that is wanted can move now. If none can, the socket becomes readable once one can. */
static PyObject *link_expect(PyObject *Py_UNUSED(module), PyObject *args) {
    MessageLink *link;
    int fd, wanted[LANES], ready = 0;
    if (!PyArg_ParseTuple(args, "O&ipp:link_expect", as_link, &link, &fd, &wanted[OUTBOUND], &wanted[INBOUND]))
        return NULL;
    Link *way = &link->way;
    way->sockets[0] = fd;
    way->kind->end_sleep(way, INBOUND, 1);
    for (int lane = 0; lane < LANES; lane++)
        ready |= wanted[lane] && !way->kind->begin_sleep(way, lane, 1, &(struct pollfd){0});
    return PyBool_FromLong(ready);
}

static void destroy(PyObject *capsule) {
    MessageLink *link = PyCapsule_GetPointer(capsule, CAPSULE);
    link_release(&link->way);
    Py_DECREF(link->bad_record);
    PyMem_Free(link);
}

static PyObject *new_link(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *session, *bad_record;
    Py_ssize_t record_size, burst;
    if (!PyArg_ParseTuple(args, "OnnO:new_link", &session, &record_size, &burst, &bad_record)) return NULL;
    if (record_size < READ_AHEAD || record_size > MAX_PAYLOAD || burst < 1)
        return PyErr_Format(PyExc_ValueError, "a link's limits are out of range");
    /* The buffers follow the struct. Only the pages in use are ever resident. */
    size_t room = 2 * (HEADER_SIZE + (size_t)record_size + LONGEST_TAG);
    MessageLink *link = PyMem_Malloc(sizeof *link + 2 * room);
    if (link == NULL) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(link, CAPSULE, destroy);
    if (capsule == NULL) {
        PyMem_Free(link);
        return NULL;
    }
    *link = (MessageLink){
        .out = {.bytes = (char *)(link + 1)},
        .in = {.bytes = (char *)(link + 1) + room},
        .record_size = (size_t)record_size,
        .burst = (size_t)burst,
        .room = room,
        .bad_record = Py_NewRef(bad_record),
    };
    if (link_open(&link->way, session, 1) < 0) Py_CLEAR(capsule);
    return capsule;
}

static PyMethodDef methods[] = {
    {"new_link", new_link, METH_VARARGS, "Makes the state of one connection for messages."},
    {"link_write", link_write, METH_VARARGS, "Returns the position, the bytes unsent, and all bytes sent so far."},
    {"link_read_note", link_read_note, METH_VARARGS, "The payload of the next record, or None."},
    {"link_read", link_read, METH_VARARGS, "Opens records into a buffer, and returns how far it is filled."},
    {"link_expect", link_expect, METH_VARARGS, "Has the peer wake this end, unless there is no need."},
    {NULL, NULL, 0, NULL},
};

int ringlet_add_message_link(PyObject *module) { return PyModule_AddFunctions(module, methods); }
