/* Opens a device, and loads its kernels. */
#include "cuda/device.h"

static gw_status connect_to(gw_device *device, const char *driver, int ordinal, gw_error *error) {
    static const char *const names[] = {GW_DRIVER_FUNCTIONS(GW_SYMBOL_NAME)};
    GW_TRY(gw_load_symbols(driver, names, GW_COUNT_OF(names), &device->driver, error));
    GW_TRY(gw_check_result(device, device->driver.initialize(0), "initialize", error));
    GW_TRY(gw_check_result(device, device->driver.get_device(&device->handle, ordinal),
                           "get_device", error));
    return gw_check_result(device, device->driver.retain_context(&device->context, device->handle),
                           "retain_context", error);
}

gw_status gw_device_open(const char *driver, int ordinal, gw_device **device, gw_error *error) {
    gw_device *opened = calloc(1, sizeof *opened);
    GW_TRY_MEMORY(opened, error);
    const gw_status status = connect_to(opened, driver, ordinal, error);
    if (status != GW_OK) {
        free(opened);
        return status;
    }
    pthread_mutex_init(&opened->rings_lock, NULL);
    *device = opened;
    return GW_OK;
}

gw_status gw_device_load_kernels(gw_device *device, const char *nvrtc, gw_error *error) {
    int major = 0;
    int minor = 0;
    GW_TRY(GW_DRIVER(device, error, get_attribute, &major, GW_CAPABILITY_MAJOR, device->handle));
    GW_TRY(GW_DRIVER(device, error, get_attribute, &minor, GW_CAPABILITY_MINOR, device->handle));
    void *image;
    GW_TRY(gw_compile_kernels(nvrtc, 10 * major + minor, &image, error));
    const gw_status status = GW_DRIVER(device, error, load_module, &device->module, image);
    free(image);
    GW_TRY(status);
#define KERNEL_NAME(name) #name,
    static const char *const names[] = {GW_DEVICE_KERNELS(KERNEL_NAME)};
    for (size_t index = 0; index < GW_KERNEL_COUNT; index++) {
        GW_TRY(GW_DRIVER(device, error, get_kernel, &device->kernels[index], device->module,
                         names[index]));
    }
    return GW_OK;
}
