/* Finds torch's objects and entry points at first use, and wraps those that take no tensor. */
#include "binding/torch/torch.h"

#include <dlfcn.h>

typedef struct {
    void *place;
    const char *name;
} symbol;

/* Returns the name of the first that the library lacks, or NULL if it has all. */
static const char *load_symbols(void *library, const symbol *symbols, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *address = library == NULL ? NULL : dlsym(library, symbols[i].name);
        GW_RETURN_IF(address == NULL, symbols[i].name);
        memcpy(symbols[i].place, (const void *)&address, sizeof address);
    }
    return NULL;
}

static int load_library(void) {
    const symbol shortcuts[] = {
        {(void *)&gw_state.shortcuts.is_view, "_ZNK2at10TensorBase7is_viewEv"},
        {(void *)&gw_state.shortcuts.grad_fn, "_ZNK2at10TensorBase7grad_fnEv"},
        {(void *)&gw_state.shortcuts.output_nr, "_ZNK2at10TensorBase9output_nrEv"},
        {(void *)&gw_state.shortcuts.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv"},
        {(void *)&gw_state.shortcuts.sequence_number, "_ZN2at15sequence_number4peekEv"},
    };
    const symbol required[] = {
        {(void *)&gw_state.libtorch.dtype, "aoti_torch_get_dtype"},
        {(void *)&gw_state.libtorch.layout, "aoti_torch_get_layout"},
        {(void *)&gw_state.libtorch.device_type, "aoti_torch_get_device_type"},
        {(void *)&gw_state.libtorch.rank, "aoti_torch_get_dim"},
        {(void *)&gw_state.libtorch.sizes, "aoti_torch_get_sizes"},
        {(void *)&gw_state.libtorch.strides, "aoti_torch_get_strides"},
        {(void *)&gw_state.libtorch.storage_offset, "aoti_torch_get_storage_offset"},
        {(void *)&gw_state.libtorch.storage_size, "aoti_torch_get_storage_size"},
        {(void *)&gw_state.libtorch.data, "torch_get_const_data_ptr"},
        {(void *)&gw_state.libtorch.cpu_device, "aoti_torch_device_type_cpu"},
        {(void *)&gw_state.libtorch.meta_device, "aoti_torch_device_type_meta"},
        {(void *)&gw_state.libtorch.strided_layout, "aoti_torch_layout_strided"},
        {(void *)&gw_state.libtorch.grad_is_enabled, "aoti_torch_grad_mode_is_enabled"},
        {(void *)&gw_state.libtorch.set_grad_enabled, "aoti_torch_grad_mode_set_enabled"},
        {(void *)&gw_state.libtorch.parallel_for, "torch_parallel_for"},
    };
    const char *text = PyBytes_AsString(gw_state.torch.LIBRARY_PATH);
    GW_REQUIRE(text);
    void *library = dlopen(text, RTLD_LAZY | RTLD_NOLOAD);
    const char *missing = load_symbols(library, required, GW_COUNT_OF(required));
    GW_RAISE_IF(missing, PyExc_ImportError, "gradwire needs torch 2.11 or later: %s has no %s",
                text, missing);
    gw_state.shortcuts.found = load_symbols(library, shortcuts, GW_COUNT_OF(shortcuts)) == NULL;
    return 0;
}

static int load_constant(PyObject **place, const char *name) {
    gw_replace(place, PyObject_CallFunction(gw_state.torch.constant_named, "s", name));
    return *place == NULL ? -1 : 0;
}

int gw_torch_load(void) {
    if (gw_state.torch.loaded) {
        return 0;
    }
    GW_OWNED *bridge = PyImport_ImportModule(GW_TORCH_MODULE);
    GW_REQUIRE(bridge);
    GW_OWNED *storages = PyImport_ImportModule(GW_STORAGES_MODULE);
    GW_REQUIRE(storages);
#define FROM_BRIDGE(name) GW_REQUIRE(gw_state.torch.name = PyObject_GetAttrString(bridge, #name));
#define FROM_STORAGES(name)                                                                        \
    GW_REQUIRE(gw_state.torch.name = PyObject_GetAttrString(storages, #name));
    GW_TORCH_OBJECTS(FROM_BRIDGE)
    GW_STORAGE_FUNCTIONS(FROM_STORAGES)
    for (int i = 0; i < GW_DTYPE_COUNT; i++) {
        GW_CHECK(load_constant(&gw_state.torch.dtypes[i], gw_dtype_name(i)));
    }
    for (int i = 0; i < GW_LAYOUT_COUNT; i++) {
        GW_CHECK(load_constant(&gw_state.torch.layouts[i], gw_layout_name(i)));
    }
    for (int i = 0; i < GW_MEMORY_FORMAT_COUNT; i++) {
        GW_CHECK(load_constant(&gw_state.torch.memory_formats[i], gw_memory_format_name(i)));
    }
    GW_CHECK(load_library());
    gw_state.torch.loaded = true;
    return 0;
}

bool gw_grad_is_enabled(void) {
    return gw_state.libtorch.grad_is_enabled();
}

/* OpenMP's threads do not survive a fork, and the child would wait for them for ever. */
static void note_fork(void) {
    gw_state.forked = true;
}

int gw_torch_init(PyObject *module) {
    GW_REQUIRE_MEMORY(pthread_atfork(NULL, NULL, note_fork) == 0);
    GW_REQUIRE_MEMORY(pthread_key_create(&gw_state.pending_edges, NULL) == 0);
    return PyModule_AddIntConstant(module, "SHALLOW_GRAPH", GW_SHALLOW_GRAPH);
}

void gw_torch_parallel_for(int64_t count, gw_task task, void *context) {
    /* Two chunks make a huge page, which two threads should not fault in together. */
    if (gw_state.forked || gw_state.libtorch.parallel_for(0, count, 2, task, context) != 0) {
        task(0, count, context);
    }
}
