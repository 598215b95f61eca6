/* Tensors on a GPU, as the encoder and the reader meet them. gradwire.cuda decides which devices
 * take this path; all others are staged by torch. */
#ifndef GW_BINDING_DEVICES_H
#define GW_BINDING_DEVICES_H

#include "binding/python/python.h"

#include "container/data.h"
#include "cuda/cuda.h"

int gw_devices_init(PyObject *module);

/* 1 if `device` can move blocks of `codec`, and `queue` is then the caller's current stream. */
int gw_find_queue(PyObject *device, gw_codec codec, gw_queue *queue);

/* A tensor of bytes on `device`, of which the first `zeros` are zero. */
PyObject *gw_allocate_on(PyObject *device, uint64_t size, uint64_t zeros, uint8_t **address);

/* Relays for a span whose memory is a device's, and whose context is a gw_queue. */
gw_status gw_relay_download(const gw_span *span, uint64_t offset, uint64_t size,
                            gw_piece_handler handle, void *context, gw_error *error);
gw_status gw_relay_upload(const gw_span *span, uint64_t offset, uint64_t size,
                          gw_piece_handler handle, void *context, gw_error *error);

#endif
