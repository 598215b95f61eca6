/* The callbacks with which bulk work is divided among threads, or passed on in pieces. */
#pragma once

#include "base/status.h"

/* Calls `task` on ranges that make up [0, count), perhaps from several threads. */
typedef void (*gw_task)(int64_t begin, int64_t end, void *context);
typedef void (*gw_parallel_for)(int64_t count, gw_task task, void *context);

/* `parallel_for` may be NULL. A unit of `count` should be about 1 MiB of work. */
static inline void gw_run_tasks(gw_parallel_for parallel_for, uint64_t count, gw_task task,
                                void *context) {
    if (parallel_for != NULL && count > 1) {
        parallel_for((int64_t)count, task, context);
    } else {
        task(0, (int64_t)count, context);
    }
}

/* Takes or fills the next `size` bytes of something, which are valid only during the call. */
typedef gw_status (*gw_piece_handler)(void *context, uint8_t *piece, size_t size);
