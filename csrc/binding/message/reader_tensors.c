/* Reads a message's data into strided tensors that have no autograd state yet. */
#include "binding/message/reader.h"

#include "base/checked.h"
#include "container/pages.h"

#include <string.h>

/* Where one storage goes. */
typedef struct {
    uint32_t user_count;
    uint32_t user; /* One of the tensors that need it. */
    PyObject *device;
    PyObject *holder; /* That tensor itself if `direct`, and otherwise a tensor of bytes. */
    uint8_t *memory;  /* NULL if nothing is to be copied. */
    bool direct;
    gw_queue queue; /* It has a device if the holder and its memory are already there. */
} landing;

typedef struct {
    gw_message *message;
    const gw_tables *tables;
    PyObject *context;
    bool mapped;
    bool *wanted; /* For each tensor. */
    landing *landings;
    const uint8_t **packed; /* For each block that is not plain: where it waits to be unpacked. */
    GW_ARRAY(gw_span) spans;
} reading;

/* A tensor that the reader supplies, or that lies in such a one, is made by the caller. */
static void choose_tensors(reading *read, bool everything) {
    const gw_tables *tables = read->tables;
    for (size_t i = 0; i < tables->tensors.count; i++) {
        read->wanted[i] = tables->tensors.items[i].layout == GW_STRIDED &&
                          (everything || read->message->metadata.in_object[i]);
    }
    for (size_t i = 0; i < tables->names.count; i++) {
        read->wanted[tables->names.items[i].tensor] &= tables->names.items[i].digest.size == 0;
    }
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        const gw_tensor *tensor = &tables->tensors.items[i];
        if (tensor->flags & GW_TENSOR_HAS_ANCHOR) {
            read->wanted[i] &= read->wanted[tensor->anchor];
        }
        if (read->wanted[i]) {
            read->landings[tensor->storage].user_count++;
            read->landings[tensor->storage].user = i;
        }
    }
}

static int choose_device(reading *read, size_t index, const gw_storage **last, PyObject **device) {
    const gw_storage *storage = &read->tables->storages.items[index];
    if (*last == NULL || (*last)->device.size != storage->device.size ||
        memcmp((*last)->device.data, storage->device.data, storage->device.size) != 0) {
        GW_OWNED *name = gw_device_name(storage);
        GW_REQUIRE(name);
        gw_replace(device,
                   PyObject_CallMethodObjArgs(read->context, gw_state.names.device, name, NULL));
        GW_REQUIRE(*device);
        *last = storage;
    }
    read->landings[index].device = Py_NewRef(*device);
    return 0;
}

/* The storage's only block, if it is plain and leaves out no more than a lead for alignment. */
static const gw_block *whole_block(const gw_tables *tables, const gw_storage *storage) {
    if (storage->block_count != 1) {
        return NULL;
    }
    const gw_block *block = &tables->blocks.items[storage->first_block];
    const bool is_whole = block->pattern.axis_count == 0 && block->offset < GW_ALIGNMENT &&
                          block->offset + block->size == storage->size;
    return is_whole ? block : NULL;
}

static bool can_land_directly(const reading *read, const gw_storage *storage, const landing *land) {
    const gw_tensor *tensor = &read->tables->tensors.items[land->user];
    uint64_t extent = 0;
    return land->user_count == 1 && land->device == gw_state.torch.CPU && tensor->offset == 0 &&
           !(tensor->flags & (GW_TENSOR_CONJUGATE | GW_TENSOR_NEGATIVE)) &&
           gw_tensor_extent(read->tables, tensor, &extent) && extent == storage->size;
}

/* (dtype, sizes, strides) */
static PyObject *geometry_of(const gw_tables *tables, const gw_tensor *tensor) {
    const int64_t *sizes = &tables->numbers.items[tensor->sizes];
    return Py_BuildValue("NNN", gw_dtype_object(tensor->dtype), gw_tuple_of(sizes, tensor->rank),
                         gw_tuple_of(sizes + tensor->rank, tensor->rank));
}

static PyObject *allocate(const reading *read, const gw_storage *storage, landing *land) {
    const gw_block *whole = whole_block(read->tables, storage);
    if (whole != NULL && can_land_directly(read, storage, land)) {
        land->direct = true;
        GW_OWNED *geometry = geometry_of(read->tables, &read->tables->tensors.items[land->user]);
        return geometry == NULL ? NULL
                                : PyObject_CallObject(gw_state.torch.empty_strided, geometry);
    }
    return PyObject_CallFunction(gw_state.torch.allocate, "KO", (unsigned long long)storage->size,
                                 whole == NULL ? Py_True : Py_False);
}

static int prepare_storage(reading *read, const gw_storage *storage, landing *land) {
    const gw_block *whole = whole_block(read->tables, storage);
    if (whole != NULL && land->device != gw_state.torch.CPU) {
        const int has_queue = gw_find_queue(land->device, whole->codec, &land->queue);
        GW_CHECK(has_queue);
        if (has_queue) {
            land->holder =
                gw_allocate_on(land->device, storage->size, whole->offset, &land->memory);
            return land->holder == NULL ? -1 : 0;
        }
    }
    if (storage->block_count == 0 && land->device != gw_state.torch.CPU) {
        land->holder =
            PyObject_CallFunction(gw_state.torch.allocate, "KOO", (unsigned long long)storage->size,
                                  Py_True, land->device);
        return land->holder == NULL ? -1 : 0;
    }
    if (read->mapped && whole != NULL && gw_block_is_plain(whole)) {
        const uint64_t start =
            GW_HEADER_SIZE + read->message->header.metadata_size + whole->position - whole->offset;
        land->holder =
            PyObject_CallFunction(gw_state.torch.map_bytes, "OKK", read->message->source,
                                  (unsigned long long)start, (unsigned long long)storage->size);
        return land->holder == NULL ? -1 : 0;
    }
    GW_REQUIRE(land->holder = allocate(read, storage, land));
    GW_CHECK(PyList_Append(read->message->kept, land->holder));
    gw_view view;
    GW_CHECK(gw_view_of(land->holder, &view));
    if (!view.on_cpu || view.extent != storage->size || (view.extent > 0 && view.address == 0)) {
        PyErr_SetString(gw_state.errors.graph, "torch gave no real memory to load into");
        return -1;
    }
    land->memory = gw_memory_at(view.address);
    if (whole != NULL) {
        gw_prefer_huge_pages(land->memory, storage->size);
        memset(land->memory, 0, whole->offset);
    }
    return 0;
}

static int add_spans(reading *read, const gw_storage *storage, const landing *land) {
    const uint8_t *region = gw_message_region(read->message);
    for (uint32_t i = storage->first_block; i < storage->first_block + storage->block_count; i++) {
        const gw_block *block = &read->tables->blocks.items[i];
        if (!gw_block_is_plain(block) && region != NULL) {
            read->packed[i] = region + block->position;
            continue;
        }
        gw_span *span = GW_PUSH(read->spans);
        if (span == NULL) {
            return gw_no_memory();
        }
        *span = (gw_span){block->position, block->stored_size, land->memory + block->offset, NULL,
                          &land->queue};
        if (!gw_block_is_plain(block)) {
            GW_REQUIRE(span->memory = gw_message_scratch(read->message, span->size));
            read->packed[i] = span->memory;
        } else if (land->queue.device != NULL) {
            span->relay = gw_relay_upload;
        }
    }
    return 0;
}

static int prepare_storages(reading *read) {
    const gw_storage *last = NULL;
    GW_OWNED *device = NULL;
    for (size_t i = 0; i < read->tables->storages.count; i++) {
        const gw_storage *storage = &read->tables->storages.items[i];
        landing *land = &read->landings[i];
        if (land->user_count > 0) {
            GW_CHECK(choose_device(read, i, &last, &device));
            GW_CHECK(prepare_storage(read, storage, land));
            GW_CHECK(land->memory == NULL ? 0 : add_spans(read, storage, land));
        }
    }
    return 0;
}

/* Runs only on data that has passed its checksums. */
static int finish_storage(reading *read, const gw_storage *storage, landing *land) {
    for (uint32_t i = storage->first_block; i < storage->first_block + storage->block_count; i++) {
        const gw_block *block = &read->tables->blocks.items[i];
        if (read->packed[i] != NULL) {
            uint8_t *target = land->memory + block->offset;
            GW_CHECK(land->queue.device == NULL
                         ? gw_unpack_block(read->message, block, read->packed[i], target)
                         : gw_unpack_block_on(land->device, land->queue, block, read->packed[i],
                                              target));
        }
    }
    if (land->holder != NULL && land->device != gw_state.torch.CPU && land->queue.device == NULL) {
        gw_replace(&land->holder, GW_CALL(gw_state.torch.upload, land->holder, land->device));
        GW_REQUIRE(land->holder);
    }
    return 0;
}

static PyObject *make_tensor(const reading *read, size_t index) {
    if (!read->wanted[index]) {
        Py_RETURN_NONE;
    }
    const gw_tensor *tensor = &read->tables->tensors.items[index];
    const landing *land = &read->landings[tensor->storage];
    if (land->direct) {
        return Py_NewRef(land->holder);
    }
    return PyObject_CallFunction(gw_state.torch.view_bytes, "ONKI", land->holder,
                                 geometry_of(read->tables, tensor),
                                 (unsigned long long)tensor->offset, tensor->flags);
}

static int read_tensors(reading *read, bool everything, PyObject *tensors) {
    choose_tensors(read, everything);
    GW_CHECK(prepare_storages(read));
    GW_CHECK(gw_message_fetch(read->message, read->spans.items, read->spans.count));
    for (size_t i = 0; i < read->tables->storages.count; i++) {
        GW_CHECK(finish_storage(read, &read->tables->storages.items[i], &read->landings[i]));
    }
    for (size_t i = 0; i < read->tables->tensors.count; i++) {
        GW_CHECK(gw_append(tensors, make_tensor(read, i)));
    }
    return 0;
}

PyObject *gw_message_read_tensors(PyObject *object, PyObject *arguments) {
    gw_message *self = (gw_message *)object;
    const gw_tables *tables = &self->metadata.tables;
    int everything = 0;
    int mapped = 0;
    reading read = {.message = self, .tables = tables};
    if (!PyArg_ParseTuple(arguments, "pOp", &everything, &read.context, &mapped) ||
        gw_torch_load() < 0) {
        return NULL;
    }
    read.mapped = mapped;
    read.wanted = PyMem_Calloc(tables->tensors.count + 1, sizeof *read.wanted);
    read.landings = PyMem_Calloc(tables->storages.count + 1, sizeof *read.landings);
    read.packed = (const uint8_t **)PyMem_Calloc(tables->blocks.count + 1, sizeof *read.packed);
    const bool has_room = read.wanted && read.landings && read.packed;
    GW_OWNED *tensors = has_room ? PyList_New(0) : PyErr_NoMemory();
    const bool done = has_room && tensors != NULL && read_tensors(&read, everything, tensors) == 0;
    for (size_t i = 0; read.landings != NULL && i < tables->storages.count; i++) {
        Py_XDECREF(read.landings[i].device);
        Py_XDECREF(read.landings[i].holder);
    }
    PyMem_Free(read.wanted);
    PyMem_Free(read.landings);
    PyMem_Free((void *)read.packed);
    GW_RELEASE(read.spans);
    return done ? gw_steal(&tensors) : NULL;
}
