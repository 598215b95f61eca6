/* How the C code below the binding reports failure, and the habits that base/ supports.
 *
 * A function that can fail returns a gw_status, which the compiler makes its caller check, and
 * writes a message into a gw_error that the caller owns. Nothing here aborts, prints or knows
 * Python.
 *
 * Bytes are written through a gw_buffer and read through a gw_cursor. Both remember a failure,
 * so a run of writes or reads is checked once, at its end. Sizes that come from a message go
 * through checked.h, and are held to limits.h before memory is taken for them.
 *
 * A zeroed array, map or buffer is empty, and whoever declared it releases it. A gw_bytes only
 * borrows.
 *
 * Every folder's header includes this one, and so has checked.h and the standard headers below. */
#pragma once

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

typedef enum {
    GW_OK = 0,
    GW_FORMAT,     /* The bytes break a rule of the format. */
    GW_LIMIT,      /* The bytes are well formed, and ask for more than the limits allow. */
    GW_MEMORY,     /* An allocation failed. */
    GW_CALLBACK,   /* A function supplied by the caller failed, and holds the details itself. */
    GW_DEVICE,     /* The GPU's driver or compiler failed. */
    GW_CLOSED,     /* A connection has ended. */
    GW_TIMEOUT,    /* A peer kept a frame waiting for too long. */
    GW_UNSENDABLE, /* The format cannot express what a writer was given. */
} gw_status;

typedef struct {
    char message[384];
} gw_error;

#define GW_CHECKED __attribute__((warn_unused_result))
/* Before a local: `function` is called with its address at the end of its scope. */
#define GW_CLEANUP(function) __attribute__((cleanup(function)))

void gw_set_message(gw_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Formats the message and yields `status`. A macro, so that analysers see which status it is. */
#define GW_FAIL(error, status, ...) (gw_set_message((error), __VA_ARGS__), (status))

#define GW_OUT_OF_MEMORY(error) GW_FAIL(error, GW_MEMORY, "out of memory")

#define GW_RETURN_IF(condition, result)                                                            \
    do {                                                                                           \
        if (condition) {                                                                           \
            return (result);                                                                       \
        }                                                                                          \
    } while (0)

/* Fails if the condition holds. The other arguments are those of GW_FAIL. */
#define GW_FAIL_IF(condition, ...) GW_RETURN_IF(condition, GW_FAIL(__VA_ARGS__))

/* Returns GW_MEMORY if an allocation gave NULL. */
#define GW_TRY_MEMORY(pointer, error) GW_RETURN_IF(!(pointer), GW_OUT_OF_MEMORY(error))

/* Returns the status of a call that failed. */
#define GW_TRY(expression)                                                                         \
    do {                                                                                           \
        const gw_status gw_try_status = (expression);                                              \
        GW_RETURN_IF(gw_try_status != GW_OK, gw_try_status);                                       \
    } while (0)
