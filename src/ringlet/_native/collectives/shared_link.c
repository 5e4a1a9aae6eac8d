/* A link through shared memory: one ring buffer for each direction. docs/internals/wire.md has the layout.
 *
 * A member that is about to sleep says so, looks once more, and polls the pair's socket. One that has moved bytes
 * then looks whether the other sleeps, and sends it a byte. Both use sequentially consistent atomics, so at least
 * one of them sees what the other did. */
#include "link.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

enum { CAPACITY = 2 << 20, CACHE_LINE = 128 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t value;
} Counter;

/* What one of the two members writes. */
typedef struct {
    Counter moved[LANES]; /* bytes that it has put into its own buffer, and taken from the other's */
    Counter asleep;       /* a bit for each lane that it waits on */
    _Alignas(4096) char buffer[CAPACITY];
} Side;

const size_t shared_link_bytes = 2 * sizeof(Side);

static Side *own_side(const Link *link) { return (Side *)link->segment.buf + link->side; }

static Side *other_side(const Link *link) { return (Side *)link->segment.buf + !link->side; }

/* Never more than CAPACITY, whatever the peer has written. */
static size_t movable(const Link *link, int lane) {
    uint64_t ours = own_side(link)->moved[lane].value, theirs = other_side(link)->moved[!lane].value;
    return smaller(lane == OUTBOUND ? CAPACITY - (ours - theirs) : theirs - ours, CAPACITY);
}

static ssize_t move(Link *link, int lane, struct msghdr *message) {
    Side *own = own_side(link), *other = other_side(link);
    size_t limit = movable(link, lane), count = 0;
    if (limit == 0) {
        errno = link->error ? link->error : EAGAIN;
        return link->hung_up && !link->error ? 0 : -1;
    }
    uint64_t start = own->moved[lane].value;
    for (size_t i = 0; i < (size_t)message->msg_iovlen; i++) {
        char *part = message->msg_iov[i].iov_base;
        for (size_t left = smaller(message->msg_iov[i].iov_len, limit - count); left > 0;) {
            size_t at = (start + count) % CAPACITY, size = smaller(left, CAPACITY - at);
            lane == OUTBOUND ? memcpy(own->buffer + at, part, size) : memcpy(part, other->buffer + at, size);
            part += size, count += size, left -= size;
        }
    }
    own->moved[lane].value = start + count;
    /* If the byte cannot be sent, the peer has others to read, or its poll reports the broken connection. */
    if (other->asleep.value & 1u << !lane && atomic_exchange(&other->asleep.value, 0))
        send(link->sockets[0], "", 1, MSG_NOSIGNAL);
    return (ssize_t)count;
}

static int begin_sleep(Link *link, int lane, size_t Py_UNUSED(wanted), struct pollfd *waker) {
    own_side(link)->asleep.value |= 1u << lane;
    *waker = (struct pollfd){.fd = link->sockets[0], .events = POLLIN};
    return movable(link, lane) == 0;
}

/* As on a socket, what the peer wrote before it hung up can still be read. */
static void end_sleep(Link *link, int Py_UNUSED(lane), size_t Py_UNUSED(wanted)) {
    char ignored[64];
    own_side(link)->asleep.value = 0;
    ssize_t count = recv(link->sockets[0], ignored, sizeof ignored, 0);
    if (count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR))) return;
    if (count < 0) link->error = errno;
    link->hung_up = 1;
}

const LinkKind shared_link = {move, begin_sleep, end_sleep};
