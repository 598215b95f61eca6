/* Loads NVIDIA's libraries, and calls the driver in a device's context. */
#include "cuda/device.h"

#include <dlfcn.h>

gw_status gw_load_symbols(const char *path, const char *const *names, size_t count, void *functions,
                          gw_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    GW_FAIL_IF(library == NULL, error, GW_DEVICE, "%s", dlerror());
    for (size_t index = 0; index < count; index++) {
        void *function = dlsym(library, names[index]);
        GW_FAIL_IF(function == NULL, error, GW_DEVICE, "%s has no %s", path, names[index]);
        memcpy((char *)functions + index * sizeof function, &function, sizeof function);
    }
    return GW_OK;
}

gw_status gw_check_result(gw_device *device, int result, const char *action, gw_error *error) {
    if (result == 0) {
        return GW_OK;
    }
    const char *text = NULL;
    (void)device->driver.error_text(result, &text);
    return GW_FAIL(error, GW_DEVICE, "CUDA error %d in %s: %s", result, action,
                   text != NULL ? text : "unknown error");
}

gw_status gw_enter_context(gw_device *device, gw_error *error) {
    return gw_check_result(device, device->driver.push_context(device->context), "push_context",
                           error);
}

gw_status gw_leave_context(gw_device *device, int result, const char *action, gw_error *error) {
    void *context;
    const int popped = device->driver.pop_context(&context);
    GW_TRY(gw_check_result(device, result, action, error));
    return gw_check_result(device, popped, "pop_context", error);
}
