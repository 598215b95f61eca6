/* Finds torch's objects and entry points at first use, and wraps those that take no tensor. */
#include "binding/torch/torch.h"

static int load_library(void) {
    const char *path = PyBytes_AsString(gw_state.torch.LIBRARY_PATH);
    GW_REQUIRE(path);
    const int mode = RTLD_LAZY | RTLD_NOLOAD;
    gw_error error;
    const gw_status status =
        GW_LOAD_SYMBOLS(path, mode, GW_LIBTORCH_FUNCTIONS, &gw_state.libtorch, &error);
    GW_RAISE_IF(status != GW_OK, PyExc_ImportError, "gradwire needs torch 2.11 or later: %s",
                error.message);
    gw_state.shortcuts.found =
        GW_LOAD_SYMBOLS(path, mode, GW_SHORTCUT_FUNCTIONS, &gw_state.shortcuts, &error) == GW_OK;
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
    GW_EXPORT(SHALLOW_GRAPH);
    return PyModule_AddStringConstant(module, "KERNEL_SOURCE", gw_kernel_source);
}

void gw_torch_parallel_for(int64_t count, gw_task task, void *context) {
    /* Two chunks make a huge page, which two threads should not fault in together. */
    if (gw_state.forked || gw_state.libtorch.parallel_for(0, count, 2, task, context) != 0) {
        task(0, count, context);
    }
}
