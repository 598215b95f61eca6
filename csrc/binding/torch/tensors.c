#include "binding/torch/torch.h"

#include "base/checked.h"
#include "base/map.h"
#include "container/tables.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

struct gw_torch gw_torch;
static bool loaded;

/* A handle is the address of an at::Tensor. Each function returns 0 on success. */
static struct {
    int32_t (*dtype)(void *handle, int32_t *scalar_type);
    int32_t (*layout)(void *handle, int32_t *layout);
    int32_t (*device_type)(void *handle, int32_t *device_type);
    int32_t (*rank)(void *handle, int64_t *rank);
    int32_t (*sizes)(void *handle, int64_t **sizes);
    int32_t (*strides)(void *handle, int64_t **strides);
    int32_t (*storage_offset)(void *handle, int64_t *offset);
    int32_t (*storage_size)(void *handle, int64_t *size);
    int32_t (*data)(void *handle, const void **data);
    int32_t (*cpu_device)(void);
    int32_t (*meta_device)(void);
    int32_t (*strided_layout)(void);
    bool (*grad_is_enabled)(void);
    void (*set_grad_enabled)(bool enabled);
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, gw_task task, void *context);
} library;

static int load_library(PyObject *bridge) {
    const struct {
        void *place;
        const char *name;
    } symbols[] = {
        {(void *)&library.dtype, "aoti_torch_get_dtype"},
        {(void *)&library.layout, "aoti_torch_get_layout"},
        {(void *)&library.device_type, "aoti_torch_get_device_type"},
        {(void *)&library.rank, "aoti_torch_get_dim"},
        {(void *)&library.sizes, "aoti_torch_get_sizes"},
        {(void *)&library.strides, "aoti_torch_get_strides"},
        {(void *)&library.storage_offset, "aoti_torch_get_storage_offset"},
        {(void *)&library.storage_size, "aoti_torch_get_storage_size"},
        {(void *)&library.data, "torch_get_const_data_ptr"},
        {(void *)&library.cpu_device, "aoti_torch_device_type_cpu"},
        {(void *)&library.meta_device, "aoti_torch_device_type_meta"},
        {(void *)&library.strided_layout, "aoti_torch_layout_strided"},
        {(void *)&library.grad_is_enabled, "aoti_torch_grad_mode_is_enabled"},
        {(void *)&library.set_grad_enabled, "aoti_torch_grad_mode_set_enabled"},
        {(void *)&library.parallel_for, "torch_parallel_for"},
    };
    GW_OWNED *path = PyObject_GetAttrString(bridge, "LIBRARY_PATH");
    const char *text = path == NULL ? NULL : PyBytes_AsString(path);
    GW_REQUIRE(text);
    void *handle = dlopen(text, RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; i < GW_COUNT_OF(symbols); i++) {
        void *symbol = handle == NULL ? NULL : dlsym(handle, symbols[i].name);
        if (symbol == NULL) {
            PyErr_Format(PyExc_ImportError, "gradwire needs torch 2.11 or later: %s has no %s",
                         text, symbols[i].name);
            return -1;
        }
        memcpy(symbols[i].place, (const void *)&symbol, sizeof symbol);
    }
    return 0;
}

static int load_object(PyObject **place, PyObject *object) {
    GW_REQUIRE(object);
    gw_replace(place, object);
    return 0;
}

static int load_tables(PyObject *bridge) {
    GW_OWNED *find = PyObject_GetAttrString(bridge, "constant_named");
    GW_REQUIRE(find);
    for (int i = 0; i < GW_DTYPE_COUNT; i++) {
        GW_CHECK(
            load_object(&gw_torch.dtypes[i], PyObject_CallFunction(find, "s", gw_dtype_name(i))));
    }
    for (int i = 0; i < GW_LAYOUT_COUNT; i++) {
        GW_CHECK(
            load_object(&gw_torch.layouts[i], PyObject_CallFunction(find, "s", gw_layout_name(i))));
    }
    for (int i = 0; i < GW_MEMORY_FORMAT_COUNT; i++) {
        GW_CHECK(load_object(&gw_torch.memory_formats[i],
                             PySequence_GetItem(gw_torch.MEMORY_FORMATS, i)));
    }
    return 0;
}

bool gw_torch_is_loaded(void) {
    return loaded;
}

int gw_torch_load(void) {
    if (loaded) {
        return 0;
    }
    GW_OWNED *bridge = PyImport_ImportModule("gradwire._torch");
    GW_REQUIRE(bridge);
    GW_OWNED *storages = PyImport_ImportModule("gradwire._format.storages");
    GW_REQUIRE(storages);
#define FROM_BRIDGE(name) {&gw_torch.name, bridge, #name},
#define FROM_STORAGES(name) {&gw_torch.name, storages, #name},
    const struct {
        PyObject **place;
        PyObject *module;
        const char *name;
    } objects[] = {GW_TORCH_OBJECTS(FROM_BRIDGE) GW_STORAGE_FUNCTIONS(FROM_STORAGES)};
    for (size_t i = 0; i < GW_COUNT_OF(objects); i++) {
        GW_CHECK(load_object(objects[i].place,
                             PyObject_GetAttrString(objects[i].module, objects[i].name)));
    }
    GW_CHECK(load_tables(bridge));
    GW_CHECK(load_library(bridge));
    loaded = true;
    return 0;
}

int gw_position_in(PyObject *const *table, int count, PyObject *object) {
    for (int i = 0; i < count; i++) {
        if (table[i] == object) {
            return i;
        }
    }
    return -1;
}

/* A tensor's Python object holds its at::Tensor first. gradwire._torch checks that on import. */
static void *handle_of(PyObject *tensor) {
    return (char *)tensor + sizeof(PyObject);
}

/* Translates one of torch's enums by asking for the attribute, once for each of its values. */
typedef struct {
    int8_t known[128]; /* The position in the table, plus one. */
} translation;

static int translate(translation *cache, int32_t number, PyObject *tensor, PyObject *attribute,
                     PyObject *const *table, int count) {
    int8_t *known = &cache->known[(uint32_t)number % GW_COUNT_OF(cache->known)];
    if (*known == 0) {
        GW_OWNED *object = PyObject_GetAttr(tensor, attribute);
        GW_REQUIRE(object);
        *known = (int8_t)(gw_position_in(table, count, object) + 1);
    }
    return *known == 0 ? count : *known - 1;
}

static int refuse(const char **problem, const char *text) {
    *problem = text;
    return 0;
}

/* An expanded tensor may claim more elements than 64 bits count. It is not dense then. */
static void measure(gw_view *view) {
    uint64_t elements = 1;
    uint64_t reach = 1;
    for (uint32_t i = 0; i < view->rank; i++) {
        if (view->sizes[i] == 0) {
            view->dense = true;
            return;
        }
        elements *= (uint64_t)view->sizes[i];
        reach += (uint64_t)(view->sizes[i] - 1) * (uint64_t)view->strides[i];
    }
    view->extent = reach * gw_dtype_size(view->dtype);
    view->dense = elements == reach;
}

static int view_memory(PyObject *tensor, bool on_meta, gw_view *view, const char **problem) {
    void *handle = handle_of(tensor);
    int64_t rank = 0;
    int64_t offset = 0;
    int64_t storage_size = 0;
    int64_t *sizes = NULL;
    int64_t *strides = NULL;
    if (library.rank(handle, &rank) || library.sizes(handle, &sizes) ||
        library.strides(handle, &strides) || library.storage_offset(handle, &offset) ||
        library.storage_size(handle, &storage_size)) {
        return refuse(problem, "a tensor with no fixed shape");
    }
    view->rank = (uint32_t)rank;
    view->sizes = sizes;
    view->strides = strides;
    measure(view);
    if (view->extent == 0 || on_meta) {
        return 1;
    }
    const uint64_t start = (uint64_t)offset * gw_dtype_size(view->dtype);
    const void *data = NULL;
    if (library.data(handle, &data) == 0 && (uintptr_t)data > start &&
        start + view->extent <= (uint64_t)storage_size) {
        view->address = (uintptr_t)data;
        view->storage_address = view->address - start;
        return 1;
    }
    const int all_zeros = gw_to_truth(GW_CALL_METHOD(tensor, _is_zerotensor));
    return all_zeros != 0 ? all_zeros : refuse(problem, "a tensor whose storage has been freed");
}

int gw_try_view(PyObject *tensor, gw_view *view, const char **problem) {
    static translation dtypes;
    static translation layouts;
    *view = (gw_view){0};
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (type != gw_torch.Tensor && type != gw_torch.Parameter) {
        return refuse(problem, "a tensor subclass");
    }
    const int nested = gw_to_truth(GW_GET(tensor, is_nested));
    if (nested != 0) {
        return nested < 0 ? -1 : refuse(problem, "a nested tensor");
    }
    void *handle = handle_of(tensor);
    int32_t scalar_type = 0;
    int32_t layout_number = 0;
    int32_t device_type = 0;
    if (library.dtype(handle, &scalar_type) || library.layout(handle, &layout_number) ||
        library.device_type(handle, &device_type)) {
        return refuse(problem, "a tensor of an unknown kind");
    }
    const int dtype =
        translate(&dtypes, scalar_type, tensor, gw_names.dtype, gw_torch.dtypes, GW_DTYPE_COUNT);
    GW_CHECK(dtype);
    const int layout = translate(&layouts, layout_number, tensor, gw_names.layout, gw_torch.layouts,
                                 GW_LAYOUT_COUNT);
    GW_CHECK(layout);
    if (dtype == GW_DTYPE_COUNT) {
        return refuse(problem, "a quantized tensor, or one of an unknown dtype");
    }
    if (layout == GW_LAYOUT_COUNT) {
        return refuse(problem, "a tensor with an opaque layout, such as mkldnn's");
    }
    view->dtype = (gw_dtype)dtype;
    view->layout = (gw_layout)layout;
    view->on_cpu = device_type == library.cpu_device();
    if (layout != GW_STRIDED) {
        return 1;
    }
    const int stored = gw_to_truth(GW_CALL(gw_torch.has_storage, tensor));
    if (stored <= 0) {
        return stored < 0 ? -1 : refuse(problem, "a tensor with no storage, as torch.func makes");
    }
    return view_memory(tensor, device_type == library.meta_device(), view, problem);
}

int gw_view_again(PyObject *tensor, gw_view *view) {
    int32_t device_type = 0;
    const char *problem = NULL;
    *view = (gw_view){.dtype = view->dtype};
    if (library.device_type(handle_of(tensor), &device_type) != 0 ||
        view_memory(tensor, device_type == library.meta_device(), view, &problem) <= 0) {
        PyErr_Clear();
        return gw_view_of(tensor, view);
    }
    view->on_cpu = device_type == library.cpu_device();
    return 0;
}

int gw_view_of(PyObject *tensor, gw_view *view) {
    const char *problem = NULL;
    const int readable = gw_try_view(tensor, view, &problem);
    if (readable == 0) {
        PyErr_Format(gw_graph_error, "%s (%R) cannot travel; make it a plain torch.Tensor first",
                     problem, Py_TYPE(tensor));
    }
    return readable > 0 ? 0 : -1;
}

int gw_put_geometry(gw_buffer *buffer, PyObject *tensor) {
    void *handle = handle_of(tensor);
    struct {
        int32_t dtype;
        int32_t layout;
        int64_t rank;
        int64_t offset;
    } head = {0};
    int64_t *sizes = NULL;
    int64_t *strides = NULL;
    bool failed = library.dtype(handle, &head.dtype) || library.layout(handle, &head.layout) ||
                  library.rank(handle, &head.rank) || library.sizes(handle, &sizes);
    if (!failed && head.layout == library.strided_layout()) {
        failed = library.strides(handle, &strides) || library.storage_offset(handle, &head.offset);
    }
    if (failed) {
        PyErr_SetString(gw_graph_error, "a tensor with no fixed shape cannot travel");
        return -1;
    }
    gw_put_raw(buffer, &head, sizeof head);
    gw_put_raw(buffer, sizes, (size_t)head.rank * sizeof *sizes);
    gw_put_raw(buffer, strides, strides == NULL ? 0 : (size_t)head.rank * sizeof *strides);
    return 0;
}

int gw_lazy_flags(PyObject *tensor) {
    const int conjugate = gw_to_truth(GW_CALL_METHOD(tensor, is_conj));
    GW_CHECK(conjugate);
    const int negative = gw_to_truth(GW_CALL_METHOD(tensor, is_neg));
    GW_CHECK(negative);
    return (conjugate ? GW_TENSOR_CONJUGATE : 0) | (negative ? GW_TENSOR_NEGATIVE : 0);
}

int gw_same_memory(PyObject *left, PyObject *right) {
    if (left == right) {
        return 1;
    }
    gw_view first;
    gw_view second;
    GW_CHECK(gw_view_of(left, &first));
    GW_CHECK(gw_view_of(right, &second));
    if (first.layout != GW_STRIDED || second.layout != GW_STRIDED ||
        gw_view_signature(&first) != gw_view_signature(&second)) {
        return 0;
    }
    const int flags = gw_lazy_flags(left);
    GW_CHECK(flags);
    const int other_flags = gw_lazy_flags(right);
    GW_CHECK(other_flags);
    return flags == other_flags;
}

uint64_t gw_view_signature(const gw_view *view) {
    uint64_t signature = gw_mix(view->address, view->dtype);
    for (uint32_t i = 0; i < view->rank; i++) {
        signature = gw_mix(gw_mix(signature, (uint64_t)view->sizes[i]), (uint64_t)view->strides[i]);
    }
    return signature;
}

bool gw_grad_is_enabled(void) {
    return library.grad_is_enabled();
}

void gw_set_grad_enabled(bool enabled) {
    library.set_grad_enabled(enabled);
}

/* OpenMP's threads do not survive a fork, and the child would wait for them for ever. */
static bool forked;

static void note_fork(void) {
    forked = true;
}

int gw_torch_init(PyObject *Py_UNUSED(module)) {
    return pthread_atfork(NULL, NULL, note_fork) == 0 ? 0 : gw_no_memory();
}

void gw_torch_parallel_for(int64_t count, gw_task task, void *context) {
    /* Two chunks make a huge page, which two threads should not fault in together. */
    if (forked || library.parallel_for(0, count, 2, task, context) != 0) {
        task(0, count, context);
    }
}
