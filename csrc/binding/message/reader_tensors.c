/* Reads a message's data into strided tensors that have no autograd state yet. */
#include "binding/message/reader.h"

#include "container/pages.h"

/* Zeros take no bytes in a message, so a small message can ask for any number of them. Beyond these
 * sizes, they get pages only once they are touched. */
enum {
    EAGER_ZEROS_IN_STORAGE = 1 << 20,
    EAGER_ZEROS_IN_MESSAGE = 16 << 20,
    FEW_ZEROS = 4096,
};

/* Where one storage is loaded to. */
typedef struct {
    uint32_t user_count;
    uint32_t user; /* One of the tensors that need it. */
    size_t widest; /* The size of their largest elements. */
    PyObject *device;
    PyObject *holder; /* That tensor itself if `direct`, and otherwise a tensor of bytes. */
    uint8_t *memory;  /* NULL if nothing is to be copied. */
    bool direct;
    gw_queue queue; /* Has a device if the holder is already on a GPU. */
} destination;

typedef struct {
    gw_message *message;
    const gw_tables *tables;
    PyObject *load_context;
    int mapped;
    int replays;    /* The graph will run, and so every tensor is wanted. */
    uint64_t zeros; /* How many bytes of its storages so far no block fills. */
    bool *wanted;   /* For each tensor. */
    destination *destinations;
    const uint8_t **packed; /* For each block that is not plain: where it waits to be unpacked. */
    GW_ARRAY(gw_span) spans;
} tensor_loader;

/* Leaves out each weight that was sent by reference, and each tensor that lies in such a weight's
 * memory. Python takes those from the reader's own model. */
static void choose_tensors(tensor_loader *loader) {
    const gw_tables *tables = loader->tables;
    for (size_t i = 0; i < tables->tensors.count; i++) {
        loader->wanted[i] = tables->tensors.items[i].layout == GW_STRIDED &&
                            gw_subset_has(&loader->message->subset, i) &&
                            (loader->replays || loader->message->metadata.in_object[i]);
    }
    for (size_t i = 0; i < tables->names.count; i++) {
        loader->wanted[tables->names.items[i].tensor] &= tables->names.items[i].digest.size == 0;
    }
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        const gw_tensor *tensor = &tables->tensors.items[i];
        if (tensor->flags & GW_TENSOR_HAS_ANCHOR) {
            loader->wanted[i] &= loader->wanted[tensor->anchor];
        }
        if (loader->wanted[i]) {
            destination *into = &loader->destinations[tensor->storage];
            into->user_count++;
            into->user = i;
            into->widest = gw_max(into->widest, gw_dtype_size(tensor->dtype));
        }
    }
}

static int choose_device(tensor_loader *loader, size_t index, const gw_storage **last,
                         PyObject **device) {
    const gw_storage *storage = &loader->tables->storages.items[index];
    if (*last == NULL || (*last)->device.size != storage->device.size ||
        memcmp((*last)->device.data, storage->device.data, storage->device.size) != 0) {
        GW_OWNED *name = gw_device_name(storage);
        GW_REQUIRE(name);
        gw_replace(device, GW_INVOKE(loader->load_context, LoadCallbacks, device, name));
        GW_REQUIRE(*device);
        *last = storage;
    }
    loader->destinations[index].device = Py_NewRef(*device);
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

static bool can_load_directly(const tensor_loader *loader, const gw_storage *storage,
                              const destination *into) {
    const gw_tensor *tensor = &loader->tables->tensors.items[into->user];
    uint64_t extent = 0;
    return into->user_count == 1 && into->device == gw_state.torch.CPU && tensor->offset == 0 &&
           !(tensor->flags & (GW_TENSOR_CONJUGATE | GW_TENSOR_NEGATIVE)) &&
           gw_tensor_extent(loader->tables, tensor, &extent) && extent == storage->size;
}

static uint64_t filled_size(const gw_tables *tables, const gw_storage *storage) {
    uint64_t size = 0;
    for (uint32_t i = 0; i < storage->block_count; i++) {
        size += tables->blocks.items[storage->first_block + i].size;
    }
    return size;
}

static PyObject *allocate_zeros(tensor_loader *loader, const gw_storage *storage,
                                unsigned long long size) {
    const uint64_t zeros = storage->size - filled_size(loader->tables, storage);
    loader->zeros += zeros;
    const bool is_lazy = size >= EAGER_ZEROS_IN_STORAGE ||
                         (zeros > FEW_ZEROS && loader->zeros > EAGER_ZEROS_IN_MESSAGE);
    return is_lazy ? PyObject_CallFunction(gw_state.torch.lazy_zeros, "K", size)
                   : PyObject_CallFunction(gw_state.torch.allocate, "KO", size, Py_True);
}

static PyObject *allocate(tensor_loader *loader, const gw_storage *storage, destination *into) {
    const gw_block *whole = whole_block(loader->tables, storage);
    if (whole != NULL && can_load_directly(loader, storage, into)) {
        into->direct = true;
        const gw_tensor *tensor = &loader->tables->tensors.items[into->user];
        const int64_t *sizes = &loader->tables->numbers.items[tensor->sizes];
        return PyObject_CallFunction(
            gw_state.torch.empty_strided, "NNN", gw_dtype_object(tensor->dtype),
            gw_tuple_of(sizes, tensor->rank), gw_tuple_of(sizes + tensor->rank, tensor->rank));
    }
    return whole == NULL ? allocate_zeros(loader, storage, storage->size)
                         : PyObject_CallFunction(gw_state.torch.allocate, "KO",
                                                 (unsigned long long)storage->size, Py_False);
}

/* Allocates zeros with the same misalignment as the sender's storage, since BLAS rounds differently
 * on unaligned memory. This is only for replaying a graph. Some kernels crash on such memory, and
 * loading values must be safe for an untrusted message. */
static PyObject *allocate_skewed(tensor_loader *loader, const gw_storage *storage) {
    const unsigned long long size = storage->size + storage->skew;
    GW_OWNED *whole = allocate_zeros(loader, storage, size);
    gw_tensor_info info;
    GW_REQUIRE_OR_NULL(whole);
    GW_CHECK_OR_NULL(gw_inspect_tensor(whole, &info));
    return PyObject_CallFunction(
        gw_state.torch.map_bytes, "NIK",
        gw_memoryview_of(whole, gw_memory_at(info.address), info.extent, true), storage->skew,
        (unsigned long long)storage->size);
}

static int prepare_storage(tensor_loader *loader, const gw_storage *storage, destination *into) {
    const gw_block *whole = whole_block(loader->tables, storage);
    if (whole != NULL && into->device != gw_state.torch.CPU) {
        const int has_queue = gw_find_queue(into->device, whole->codec, &into->queue);
        GW_CHECK(has_queue);
        if (has_queue) {
            into->holder =
                gw_allocate_on(into->device, storage->size, whole->offset, &into->memory);
            return into->holder == NULL ? -1 : 0;
        }
    }
    if (storage->block_count == 0 && into->device != gw_state.torch.CPU) {
        into->holder =
            PyObject_CallFunction(gw_state.torch.allocate, "KOO", (unsigned long long)storage->size,
                                  Py_True, into->device);
        return into->holder == NULL ? -1 : 0;
    }
    const bool is_skewed = storage->skew != 0 && storage->size > 0 && loader->replays &&
                           into->device == gw_state.torch.CPU;
    /* Some kernels crash on elements that are not aligned, so such a buffer's are copied. */
    const bool is_aligned = (uintptr_t)loader->message->buffer.buf % into->widest == 0;
    if (loader->mapped && is_aligned && !is_skewed && whole != NULL && gw_block_is_plain(whole)) {
        const uint64_t start = GW_HEADER_SIZE + loader->message->header.metadata_size +
                               whole->position - whole->offset;
        into->holder =
            PyObject_CallFunction(gw_state.torch.map_bytes, "OKK", loader->message->source,
                                  (unsigned long long)start, (unsigned long long)storage->size);
        return into->holder == NULL ? -1 : 0;
    }
    GW_REQUIRE(into->holder =
                   is_skewed ? allocate_skewed(loader, storage) : allocate(loader, storage, into));
    GW_CHECK(PyList_Append(loader->message->kept, into->holder));
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(into->holder, &info));
    GW_RAISE_IF(!info.on_cpu || info.extent != storage->size ||
                    (info.extent > 0 && info.address == 0),
                gw_state.errors.graph, "torch gave no real memory to load into");
    into->memory = gw_memory_at(info.address);
    if (whole != NULL) {
        gw_prefer_huge_pages(into->memory, storage->size);
        memset(into->memory, 0, whole->offset);
    } else if (gw_has_wide_gaps(filled_size(loader->tables, storage), storage->size)) {
        gw_avoid_huge_pages(into->memory, storage->size);
    }
    return 0;
}

static int add_spans(tensor_loader *loader, const gw_storage *storage, const destination *into) {
    const uint8_t *region = gw_message_region(loader->message);
    for (uint32_t i = storage->first_block; i < storage->first_block + storage->block_count; i++) {
        const gw_block *block = &loader->tables->blocks.items[i];
        if (!gw_block_is_plain(block) && region != NULL) {
            loader->packed[i] = region + block->position;
            continue;
        }
        GW_APPEND(span, loader->spans)
        *span = (gw_span){block->position, block->stored_size, into->memory + block->offset, NULL,
                          &into->queue};
        if (!gw_block_is_plain(block)) {
            GW_REQUIRE(span->memory = gw_scratch_in(loader->message->kept, span->size));
            loader->packed[i] = span->memory;
        } else if (into->queue.device != NULL) {
            span->relay = gw_relay_upload;
        }
    }
    return 0;
}

static int prepare_storages(tensor_loader *loader) {
    const gw_storage *last = NULL;
    GW_OWNED *device = NULL;
    for (size_t i = 0; i < loader->tables->storages.count; i++) {
        const gw_storage *storage = &loader->tables->storages.items[i];
        destination *into = &loader->destinations[i];
        if (into->user_count > 0) {
            GW_CHECK(choose_device(loader, i, &last, &device));
            GW_CHECK(prepare_storage(loader, storage, into));
            GW_CHECK(into->memory == NULL ? 0 : add_spans(loader, storage, into));
        }
    }
    return 0;
}

/* Runs only on data that has passed its checksums. */
static int finish_storage(tensor_loader *loader, const gw_storage *storage, destination *into) {
    for (uint32_t i = storage->first_block; i < storage->first_block + storage->block_count; i++) {
        const gw_block *block = &loader->tables->blocks.items[i];
        if (loader->packed[i] != NULL) {
            uint8_t *target = into->memory + block->offset;
            GW_CHECK(into->queue.device == NULL
                         ? gw_unpack_block(loader->message, block, loader->packed[i], target)
                         : gw_unpack_block_on(into->device, into->queue, block, loader->packed[i],
                                              target));
        }
    }
    if (into->holder != NULL && into->device != gw_state.torch.CPU && into->queue.device == NULL) {
        gw_replace(&into->holder, GW_CALL(gw_state.torch.upload, into->holder, into->device));
        GW_REQUIRE(into->holder);
    }
    return 0;
}

static PyObject *make_tensor(const tensor_loader *loader, size_t index) {
    if (!loader->wanted[index]) {
        Py_RETURN_NONE;
    }
    const gw_tensor *tensor = &loader->tables->tensors.items[index];
    const destination *into = &loader->destinations[tensor->storage];
    if (into->direct) {
        return Py_NewRef(into->holder);
    }
    const int64_t *sizes = &loader->tables->numbers.items[tensor->sizes];
    return PyObject_CallFunction(gw_state.torch.view_bytes, "ONNNKI", into->holder,
                                 gw_dtype_object(tensor->dtype), gw_tuple_of(sizes, tensor->rank),
                                 gw_tuple_of(sizes + tensor->rank, tensor->rank),
                                 (unsigned long long)tensor->offset, tensor->flags);
}

static void release_loader(tensor_loader *loader) {
    for (size_t i = 0; loader->destinations != NULL && i < loader->tables->storages.count; i++) {
        Py_XDECREF(loader->destinations[i].device);
        Py_XDECREF(loader->destinations[i].holder);
    }
    free(loader->wanted);
    free(loader->destinations);
    free((void *)loader->packed);
    GW_RELEASE(loader->spans);
}

PyObject *gw_message_read_tensors(gw_message *self, PyObject *arguments) {
    const gw_tables *tables = &self->metadata.tables;
    GW_CLEANUP(release_loader)
    tensor_loader loader = {
        .message = self,
        .tables = tables,
        .wanted = gw_allocate(tables->tensors.count, sizeof(bool)),
        .destinations = gw_allocate(tables->storages.count, sizeof(destination)),
        .packed = (const uint8_t **)gw_allocate(tables->blocks.count, sizeof(uint8_t *)),
    };
    GW_RETURN_IF(!loader.wanted || !loader.destinations || !loader.packed, PyErr_NoMemory());
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTuple(arguments, "pOp", &loader.replays, &loader.load_context, &loader.mapped));
    GW_CHECK_OR_NULL(gw_torch_load());
    choose_tensors(&loader);
    GW_CHECK_OR_NULL(prepare_storages(&loader));
    GW_CHECK_OR_NULL(gw_message_fetch(self, loader.spans.items, loader.spans.count));
    for (size_t i = 0; i < tables->storages.count; i++) {
        GW_CHECK_OR_NULL(
            finish_storage(&loader, &tables->storages.items[i], &loader.destinations[i]));
    }
    GW_OWNED *tensors = PyList_New(0);
    for (size_t i = 0; tensors != NULL && i < tables->tensors.count; i++) {
        GW_CHECK_OR_NULL(gw_append(tensors, make_tensor(&loader, i)));
    }
    return gw_steal(&tensors);
}
