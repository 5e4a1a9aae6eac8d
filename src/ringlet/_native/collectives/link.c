/* A link over sockets, and the opening of either kind. */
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

static const LinkKind socket_link = {move_on_socket, begin_sleep_on_socket, end_sleep_on_socket};

int link_open(Link *link, PyObject *session, int encrypt) {
    PyObject *sockets, *keys[LANES];
    unsigned long long seal, open, tag_size, records_per_key;
    int *fds = link->sockets;
    _Static_assert(MAX_PATHS == 4, "the format below");
    if (!PyArg_ParseTuple(session, "O!(KKKK)OO|w*p", &PyTuple_Type, &sockets, &seal, &open, &tag_size, &records_per_key,
                          &keys[OUTBOUND], &keys[INBOUND], &link->segment, &link->side) ||
        !PyArg_ParseTuple(sockets, "i|iii", &fds[0], &fds[1], &fds[2], &fds[3]))
        return -1;
    int shared = link->segment.obj != NULL;
    if (tag_size == 0 || tag_size > LONGEST_TAG || records_per_key == 0 ||
        (shared && (size_t)link->segment.len != shared_link_bytes)) {
        PyErr_SetString(PyExc_ValueError, "a link's cipher or shared segment does not fit");
        return -1;
    }
    for (int lane = 0; lane < LANES; lane++)
        link->ciphers[lane] = (Cipher){(Encrypt *)(uintptr_t)seal, (Decrypt *)(uintptr_t)open,
                                       .tag_size = encrypt && !shared ? (size_t)tag_size : 0,
                                       .keys = Py_NewRef(keys[lane]), .records_per_key = records_per_key};
    link->paths = (int)PyTuple_Size(sockets);
    link->kind = shared ? &shared_link : &socket_link;
    return 0;
}

void link_release(Link *link) {
    for (int lane = 0; lane < LANES; lane++) Py_XDECREF(link->ciphers[lane].keys);
    PyBuffer_Release(&link->segment);
}
