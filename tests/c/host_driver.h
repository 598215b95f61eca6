/* What tests set and read in the stand-in for libcuda. */
#ifndef GW_TESTS_HOST_DRIVER_H
#define GW_TESTS_HOST_DRIVER_H

#include <stdatomic.h>
#include <stddef.h>

extern int host_driver_capability;
extern int host_driver_eager;            /* Run work as it is queued. */
extern int host_driver_calls_to_failure; /* The call that counts this down to 0 fails. */
extern int host_driver_broken_kernel;    /* This kernel does nothing. */

extern atomic_long host_driver_resources;
extern atomic_long host_driver_pinnings;
extern atomic_long host_driver_launches;
extern atomic_long host_driver_bytes_moved;
extern void *_Atomic host_driver_last_stream;

/* The copies and launches that this thread has queued, and that have not run. */
size_t host_driver_pending(void);

#endif
