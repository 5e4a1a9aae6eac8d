/* A link over sockets. */
#include "link.h"

static int current_socket(const Link *link, int lane) {
    return link->sockets[link->positions[lane] / STRIPE % (size_t)link->paths];
}

static size_t left_on_socket(const Link *link, int lane) {
    return link->paths == 1 ? SIZE_MAX : STRIPE - link->positions[lane] % STRIPE;
}

static ssize_t move_on_socket(Link *link, int lane, struct msghdr *message) {
    size_t left = left_on_socket(link, lane);
    for (size_t i = 0; i < (size_t)message->msg_iovlen; i++)
        left -= message->msg_iov[i].iov_len = smaller(message->msg_iov[i].iov_len, left);
    int fd = current_socket(link, lane);
    void *first = message->msg_iov->iov_base;
    size_t length = message->msg_iov->iov_len;
    ssize_t count;
    if (message->msg_iovlen > 1)
        count = lane == OUTBOUND ? sendmsg(fd, message, MSG_NOSIGNAL) : recvmsg(fd, message, 0);
    else /* These are quicker, as the kernel has no list of parts to fetch. */
        count = lane == OUTBOUND ? send(fd, first, length, MSG_NOSIGNAL) : recv(fd, first, length, 0);
    if (count > 0) link->positions[lane] += (size_t)count;
    return count;
}

/* `poll` then calls the socket readable only once it holds `nbytes`. If this fails, it just wakes sooner. */
static void set_low_water(const Link *link, size_t nbytes) {
    int mark = (int)smaller(smaller(nbytes, HIGHEST_MARK), left_on_socket(link, INBOUND));
    setsockopt(current_socket(link, INBOUND), SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
}

static int begin_sleep_on_socket(Link *link, int lane, size_t wanted, struct pollfd *waker) {
    if (wanted > 1) set_low_water(link, wanted);
    *waker = (struct pollfd){.fd = current_socket(link, lane), .events = lane == OUTBOUND ? POLLOUT : POLLIN};
    return 1;
}

static void end_sleep_on_socket(Link *link, int Py_UNUSED(lane), size_t wanted) {
    if (wanted > 1) set_low_water(link, 1); /* On macOS the mark would hold back reads as well. */
}

const LinkKind socket_link = {move_on_socket, begin_sleep_on_socket, end_sleep_on_socket};
