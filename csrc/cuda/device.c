/* Opens a device, and loads its kernels. */
#include "cuda/device.h"

#include "base/array.h"

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see that GW_SCOPED frees. */
gw_status gw_device_open(const char *driver, int ordinal, gw_device **opened, gw_error *error) {
    GW_SCOPED gw_device *device = calloc(1, sizeof *device);
    GW_TRY_MEMORY(device, error);
    GW_TRY(GW_LOAD_SYMBOLS(driver, RTLD_NOW, GW_DRIVER_FUNCTIONS, &device->driver, error));
    GW_TRY(gw_check_result(device, device->driver.initialize(0), "initialize", error));
    GW_TRY(gw_check_result(device, device->driver.get_device(&device->handle, ordinal),
                           "get_device", error));
    GW_TRY(gw_check_result(device, device->driver.retain_context(&device->context, device->handle),
                           "retain_context", error));
    pthread_mutex_init(&device->rings_lock, NULL);
    *opened = device;
    device = NULL; /* So that it is not freed. */
    return GW_OK;
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */

gw_status gw_device_capability(gw_device *device, int *capability, gw_error *error) {
    int major = 0;
    int minor = 0;
    GW_TRY(GW_DRIVER(device, error, get_attribute, &major, GW_CAPABILITY_MAJOR, device->handle));
    GW_TRY(GW_DRIVER(device, error, get_attribute, &minor, GW_CAPABILITY_MINOR, device->handle));
    *capability = (10 * major) + minor;
    return GW_OK;
}

gw_status gw_device_load_kernels(gw_device *device, const void *image, gw_error *error) {
    GW_TRY(GW_DRIVER(device, error, load_module, &device->module, image));
#define KERNEL_NAME(name) #name,
    static const char *const names[] = {GW_DEVICE_KERNELS(KERNEL_NAME)};
    for (size_t index = 0; index < GW_KERNEL_COUNT; index++) {
        GW_TRY(GW_DRIVER(device, error, get_kernel, &device->kernels[index], device->module,
                         names[index]));
    }
    return GW_OK;
}
