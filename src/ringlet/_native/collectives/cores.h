/* Work on cores that nothing else wants. Threads last for one call, so none is left to a fork or to exit. */
#pragma once

#include <pthread.h>
#include <stddef.h>

/* Says how many cores this process may use. Until then there is none to spare. */
void cores_set(int count);

/* The cores that are idle now, less one for the rest of the machine. It can be negative. */
int cores_spare(void);

/* Starts a thread that takes no signals. Returns whether it did. */
int cores_start(pthread_t *thread, void *(*work)(void *), void *argument);

/* memcpy, shared between spare cores if it is long. With `bypass_cache`, the destination is not read first. */
void cores_copy(char *to, const char *from, size_t nbytes, int bypass_cache);
