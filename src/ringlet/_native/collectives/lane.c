#include "lane.h"

#include <errno.h>
#include <string.h>

#include "kernels.h"

static Outcome broken(Lane *lane, const char *reason) {
    lane->reason = reason;
    lane->error = errno;
    return LINK_BROKEN;
}

/* The address of `nbytes` at an operand, or NULL if they are out of bounds. Input that is not contiguous is
 * gathered into `bounce`, which is NULL for an operand that will be written. */
static char *locate(const Job *job, int64_t operand, size_t nbytes, char *bounce) {
    static char nothing;
    uint64_t buffer = (uint64_t)operand >> BUFFER_SHIFT;
    size_t start = (size_t)((uint64_t)operand - (buffer << BUFFER_SHIFT));
    if (nbytes == 0) return &nothing;
    if (buffer == INPUT) {
        if (bounce == NULL || nbytes > MAX_GATHER || start + nbytes > job->input.nbytes) return NULL;
        char *in_place = (char *)leaves_find(&job->input, start, nbytes);
        if (in_place == NULL) leaves_gather(&job->input, start, nbytes, bounce);
        return in_place ? in_place : bounce;
    }
    if (buffer < RESULT || buffer - RESULT >= job->buffer_count) return NULL;
    const Py_buffer *view = &job->buffers[buffer - RESULT];
    if (nbytes > (size_t)view->len || start > (size_t)view->len - nbytes) return NULL;
    return bounce == NULL && view->readonly ? NULL : (char *)view->buf + start;
}

static Outcome compute(const Job *job, const Instruction *step, char *bounce) {
    size_t amount = (size_t)step->amount;
    char *at[RINGLET_OPERANDS];
    double coefficients[RINGLET_COEFFICIENTS];
    int code = (int)step->target, copying = step->action == COPY;
    if (!copying && (code < 0 || code >= ringlet_kernel_count() || (size_t)step->row >= job->rows)) return MISFIT;
    for (int i = 0; i < RINGLET_OPERANDS; i++) {
        size_t nbytes = copying ? (i <= RINGLET_A ? amount : 0) : ringlet_operand_bytes(code, i, amount);
        /* A copy gathers straight into its destination. */
        char *room = i == RINGLET_OUT || i == RINGLET_AUX ? NULL : copying ? at[RINGLET_OUT] : bounce;
        if ((at[i] = locate(job, step->operands[i], nbytes, room)) == NULL) return MISFIT;
    }
    if (copying) {
        if (at[RINGLET_A] != at[RINGLET_OUT]) memmove(at[RINGLET_OUT], at[RINGLET_A], amount);
    } else {
        memcpy(coefficients, job->coefficients + (size_t)step->row * sizeof coefficients, sizeof coefficients);
        ringlet_run_kernel(code, at[RINGLET_OUT], at[RINGLET_A], at[RINGLET_B], at[RINGLET_AUX], amount, coefficients);
    }
    return FINISHED;
}

static Outcome start_record(const Job *job, Lane *lane, int side) {
    const Executor *executor = job->executor;
    const Instruction *step = &lane->step;
    size_t length = (size_t)step->amount;
    if (step->action != (side == OUTBOUND ? SEND : RECEIVE) || length > MAX_PAYLOAD || step->target < 0 ||
        step->target >= executor->size || executor->links[step->target].kind == NULL)
        return MISFIT;
    Cipher *cipher = &executor->links[step->target].ciphers[side];
    char *record = executor->scratch[side].record;

    lane->payload = side == OUTBOUND ? locate(job, step->operands[RINGLET_A], length, record + HEADER_SIZE)
                                     : locate(job, step->operands[RINGLET_OUT], length, NULL);
    if (lane->payload == NULL) return MISFIT;
    lane->started = 1;
    lane->moved = 0;
    lane->size = HEADER_SIZE + length + cipher->tag_size;
    if (side == OUTBOUND) {
        store_little(record, length, 4);
        store_little(record + 4, job->flags, 4);
        store_little(record + 8, job->number, 8);
        store_little(record + 16, job->signature, 8);
        if (cipher->tag_size && cipher_seal(cipher, record, lane->payload, length, record + HEADER_SIZE) < 0)
            return broken(lane, "libsodium did not seal a record");
    }
    return UNFINISHED;
}

/* One call for as much of the record as the link takes or has. In clear, the payload is not copied. */
static Outcome move_bytes(const Job *job, Lane *lane, int side) {
    int64_t rank = lane->step.target;
    Link *link = &job->executor->links[rank];
    int clear = link->ciphers[side].tag_size == 0;
    struct iovec parts[2] = {{job->executor->scratch[side].record + lane->moved, lane->size - lane->moved}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 1};
    if (clear && lane->moved >= HEADER_SIZE) {
        parts[0].iov_base = lane->payload + (lane->moved - HEADER_SIZE);
    } else if (clear) {
        parts[0].iov_len = HEADER_SIZE - lane->moved;
        parts[1] = (struct iovec){lane->payload, lane->size - HEADER_SIZE};
        message.msg_iovlen = 2;
    }
    ssize_t count = link->kind->move(link, side, &message);
    if (count == 0) return broken(lane, "the peer closed the connection");
    /* macOS says ENOBUFS when it is briefly short of packet buffers. */
    if (count < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS) return broken(lane, NULL);
    if (count > 0) {
        lane->moved += (size_t)count;
        lane->bytes += (size_t)count;
        job->counters[TRAFFIC + 2 * rank + side] += count;
    }
    if (lane->moved == lane->size) return FINISHED;
    lane->blocked = rank;
    return UNFINISHED;
}

static Outcome check_header(const Job *job, Lane *lane, const char *header, size_t tag_size) {
    size_t length = (size_t)load_little(header, 4);
    lane->foreign = load_little(header + 16, 8) != job->signature;
    if (length > MAX_PAYLOAD) return broken(lane, "a record's length is over the limit");
    if (load_little(header + 8, 8) != job->number) return broken(lane, "a record belongs to another operation");
    if (!lane->foreign)
        return length == (size_t)lane->step.amount ? FINISHED : broken(lane, "a record has the wrong length");
    if (tag_size == 0) return SIGNATURE_DIFFERS;
    /* Only the tag can tell another call from a damaged header, so the record is read to its end. */
    lane->size = HEADER_SIZE + length + tag_size;
    lane->payload = job->executor->scratch[INBOUND].bounce;
    return FINISHED;
}

static Outcome receive(Job *job, Lane *lane) {
    Cipher *cipher = &job->executor->links[lane->step.target].ciphers[INBOUND];
    char *record = job->executor->scratch[INBOUND].record;
    size_t before = lane->moved;
    Outcome outcome = move_bytes(job, lane, INBOUND);
    if (outcome > FINISHED) return outcome;
    if (lane->moved > 0) job->unheard = 0;
    if (before < HEADER_SIZE && lane->moved >= HEADER_SIZE &&
        (outcome = check_header(job, lane, record, cipher->tag_size)) != FINISHED)
        return outcome;
    if (lane->moved > before) lane->trickling = lane->moved - before < TRICKLE && lane->size - lane->moved >= TRICKLE;
    if (lane->moved < lane->size) return UNFINISHED;

    job->counters[AWAITED] = -1;
    size_t length = lane->size - HEADER_SIZE - cipher->tag_size;
    if (cipher->tag_size && cipher_open(cipher, record, record + HEADER_SIZE, length, lane->payload) < 0)
        return broken(lane, "a record failed authentication: it was changed or replayed on the way");
    if (lane->foreign) return SIGNATURE_DIFFERS;
    job->flags |= (uint32_t)load_little(record + 4, 4);
    return FINISHED;
}

Outcome lane_take_turn(Job *job, Lane lanes[LANES], int side) {
    enum { MOST_STEPS = 8 };
    Lane *lane = &lanes[side];
    Instruction *step = &lane->step;
    lane->blocked = -1;
    for (int steps = 0, records = 0; lane->done < job->lengths[side]; steps++, lane->done++) {
        memcpy(step, job->instructions[side] + lane->done * sizeof *step, sizeof *step);
        int is_record = step->action == SEND || step->action == RECEIVE;
        if ((size_t)step->after > lanes[!side].done || (is_record && records++) || steps == MOST_STEPS)
            return UNFINISHED;
        Outcome outcome = is_record && !lane->started ? start_record(job, lane, side) : UNFINISHED;
        if (outcome != UNFINISHED) return outcome;
        outcome = !is_record         ? compute(job, step, job->executor->scratch[side].bounce)
                  : side == OUTBOUND ? move_bytes(job, lane, OUTBOUND)
                                     : receive(job, lane);
        if (outcome != FINISHED) return outcome;
        lane->started = 0;
    }
    return FINISHED;
}
