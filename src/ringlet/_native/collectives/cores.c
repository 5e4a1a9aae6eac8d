#include "cores.h"

#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

/* Starting a thread takes about as long as copying a tenth of a share. Memory feeds no more than a few cores. */
enum { SMALLEST_SHARE = 4 << 20, MOST_SHARES = 4 };

static _Atomic int cores;

void cores_set(int count) { cores = count; }

/* The threads that want a core, this one included. Only Linux says how many do at this moment. */
static int running_threads(void) {
    int running = cores;
#if defined(__linux__)
    char text[128] = {0};
    int fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return running;
    if (read(fd, text, sizeof text - 1) > 0) sscanf(text, "%*s %*s %*s %d", &running);
    close(fd);
#else
    double load;
    if (getloadavg(&load, 1) == 1) running = (int)load + 1;
#endif
    return running > 0 ? running : cores; /* Some sandboxes always say 0. */
}

int cores_spare(void) { return cores > 2 ? cores - running_threads() - 1 : -1; }

int cores_start(pthread_t *thread, void *(*work)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int started = pthread_create(thread, NULL, work, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

typedef struct {
    char *to;
    const char *from;
    size_t nbytes;
    int bypass_cache;
} Share;

static void *copy_share(void *argument) {
    const Share *share = argument;
    size_t done = 0;
#if defined(__x86_64__) /* ARM's cores notice a long run of stores by themselves. */
    if (share->bypass_cache && share->nbytes >= 4096) {
        memcpy(share->to, share->from, done = -(uintptr_t)share->to % 64);
        for (; done + 64 <= share->nbytes; done += 64)
            for (size_t at = done; at < done + 64; at += 16)
                _mm_stream_si128((__m128i *)(share->to + at), _mm_loadu_si128((const __m128i *)(share->from + at)));
        _mm_sfence();
    }
#endif
    memcpy(share->to + done, share->from + done, share->nbytes - done);
    return NULL;
}

void cores_copy(char *to, const char *from, size_t nbytes, int bypass_cache) {
    size_t count = nbytes / SMALLEST_SHARE < MOST_SHARES ? nbytes / SMALLEST_SHARE : MOST_SHARES;
    int spare = count > 1 ? cores_spare() : 0;
    count = spare <= 0 ? 1 : (size_t)spare < count ? (size_t)spare + 1 : count;
    Share shares[MOST_SHARES];
    pthread_t threads[MOST_SHARES];
    int started[MOST_SHARES];
    for (size_t i = count; i-- > 0;) {
        size_t start = nbytes / count * i;
        shares[i] = (Share){to + start, from + start, i + 1 < count ? nbytes / count : nbytes - start, bypass_cache};
        if (!(started[i] = i > 0 && cores_start(&threads[i], copy_share, &shares[i]))) copy_share(&shares[i]);
    }
    for (size_t i = 0; i < count; i++)
        if (started[i]) pthread_join(threads[i], NULL);
}
