/* One lane of a plan, taken a turn at a time. It never waits for a link, and runs without the GIL. */
#pragma once

#include "executor.h"

typedef enum {
    UNFINISHED,
    FINISHED,
    /* The failures. After one, the lane takes no further turn. */
    LINK_BROKEN,
    SIGNATURE_DIFFERS,
    MISFIT,
} Outcome;

typedef struct {
    size_t done;     /* instructions */
    size_t bytes;    /* moved in this run */
    int64_t blocked; /* the rank whose link the lane waits for, or -1 */
    Instruction step;
    int started;        /* the record of `step` is under way */
    char *payload;      /* where its plain bytes come from, or go */
    size_t moved, size; /* bytes of the record */
    int foreign;        /* the record is of another call */
    int trickling;      /* the last read brought little of a record that has much more to come */
    const char *reason; /* why the link of `step` is broken, or NULL if `error` says */
    int error;
} Lane;

/* A turn is one record and the arithmetic around it, while that is in cache. */
Outcome lane_take_turn(Job *job, Lane lanes[LANES], int side);
