/* What carries records between two members: sockets, or shared memory. */
#pragma once

#include "cipher.h"

#include <poll.h>
#include <sys/socket.h>

enum { OUTBOUND, INBOUND, LANES };
enum { MAX_PATHS = 4, STRIPE = 128 << 10 };
/* Fewer bytes than this from one read are a trickle: the link is slower than the processor. */
enum { TRICKLE = 16 << 10 };
/* Half of the smallest default receive buffer, so that the window never closes short of the low-water mark. */
enum { HIGHEST_MARK = 64 << 10 };

typedef struct Link Link;

/* All are called without the GIL. */
typedef struct {
    /* Acts as sendmsg or recvmsg does. */
    ssize_t (*move)(Link *link, int lane, struct msghdr *message);
    /* After `move` has moved nothing: sets what to poll for, or returns 0 if there is no need to sleep any more. It
     * need not wake for fewer than `wanted` bytes. `end_sleep` follows either way. */
    int (*begin_sleep)(Link *link, int lane, size_t wanted, struct pollfd *waker);
    void (*end_sleep)(Link *link, int lane, size_t wanted);
} LinkKind;

extern const LinkKind shared_link;
extern const size_t shared_link_bytes; /* of a segment */

struct Link {
    const LinkKind *kind; /* NULL until there is a link */
    Cipher ciphers[LANES];

    /* Stripes take turns on the sockets. Every plan starts on the first, so small ones use no other. */
    int sockets[MAX_PATHS], paths;
    size_t positions[LANES];

    /* Shared memory. Its one socket wakes the peer, and tells of its death. */
    Py_buffer segment;
    int side;
    int hung_up, error;
};

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* macOS, where the socket has SO_NOSIGPIPE instead */
#endif

/* These need the GIL. `session` is what `Session.for_c` gives. `link_open` returns 0, or -1 with an exception set,
 * and the link must be released either way. It does not own the sockets. */
int link_open(Link *link, PyObject *session, int encrypt);
void link_release(Link *link);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
