/* Calls the driver in a device's context. */
#include "cuda/device.h"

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
