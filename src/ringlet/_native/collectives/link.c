/* Links over sockets, and over Python objects. */
#include "link.h"

#include <errno.h>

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
    ssize_t count = lane == OUTBOUND ? sendmsg(fd, message, MSG_NOSIGNAL) : recvmsg(fd, message, 0);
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

static ssize_t move_in_python(Link *link, int lane, struct msghdr *message) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_ssize_t size = (Py_ssize_t)message->msg_iov->iov_len;
    int access = lane == OUTBOUND ? PyBUF_READ : PyBUF_WRITE;
    PyObject *view = PyMemoryView_FromMemory(message->msg_iov->iov_base, size, access);
    PyObject *moved = PyObject_CallFunction(link->calls[lane], "(N)", view);
    Py_ssize_t count = moved == NULL || moved == Py_None ? -1 : PyLong_AsSsize_t(moved);
    if (count > size || count < -1) PyErr_SetString(PyExc_ValueError, "a link's count does not fit its buffer");
    if (PyErr_Occurred()) count = RAISED;
    Py_XDECREF(moved);
    PyGILState_Release(gil);
    errno = EAGAIN;
    return count;
}

static int begin_sleep_in_python(Link *link, int lane, size_t Py_UNUSED(wanted), struct pollfd *waker) {
    *waker = link->wakers[lane];
    return 1;
}

static void end_sleep_in_python(Link *Py_UNUSED(link), int Py_UNUSED(lane), size_t Py_UNUSED(wanted)) {}

const LinkKind python_link = {move_in_python, begin_sleep_in_python, end_sleep_in_python};
