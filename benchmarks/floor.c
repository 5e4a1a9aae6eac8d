/* The least that an all-reduce over TCP can cost: its bytes over bare sockets, with no arithmetic. */

#include <errno.h>
#include <poll.h>
#include <stddef.h>
#include <sys/socket.h>

enum { PIECE = 256 << 10, PATIENCE_MS = 60000 };

static size_t piece(size_t moved, size_t total, size_t size) {
    size_t length = size - moved % size;
    if (length > total - moved) length = total - moved;
    return length < PIECE ? length : PIECE;
}

/* `calls` times, send `total` bytes to `next` while receiving as many from `previous`, going round two
   buffers of `size` bytes. With `spin` it never sleeps. Returns 0 or an errno. */
int exchange(int next, int previous, const char *out, char *in, size_t size, size_t total, long calls, int spin) {
    for (long call = 0; call < calls; call++) {
        size_t sent = 0, received = 0;
        while (sent < total || received < total) {
            size_t before = sent + received;
            if (sent < total) {
                ssize_t n = send(next, out + sent % size, piece(sent, total, size), MSG_DONTWAIT | MSG_NOSIGNAL);
                if (n < 0 && errno != EAGAIN) return errno;
                if (n > 0) sent += n;
            }
            if (received < total) {
                ssize_t n = recv(previous, in + received % size, piece(received, total, size), MSG_DONTWAIT);
                if (n == 0) return ECONNRESET;
                if (n < 0 && errno != EAGAIN) return errno;
                if (n > 0) received += n;
            }
            if (sent + received == before && !spin) {
                struct pollfd ends[] = {
                    {.fd = sent < total ? next : -1, .events = POLLOUT},
                    {.fd = received < total ? previous : -1, .events = POLLIN},
                };
                if (poll(ends, 2, PATIENCE_MS) == 0) return ETIMEDOUT;
            }
        }
    }
    return 0;
}
