/* Reads a tensor's dtype, geometry and address through libtorch, without copying anything. */
#include "binding/torch/torch.h"

#include "container/tables.h"

int gw_position_in(PyObject *const *table, int count, PyObject *object) {
    for (int i = 0; i < count; i++) {
        if (table[i] == object) {
            return i;
        }
    }
    return -1;
}

/* Translates a value of one of torch's enums by asking the tensor for the attribute, and remembers
 * the answer. Returns its position in `table`, or `count` if it has none. */
static int translate(int8_t *cache, int32_t number, PyObject *tensor, PyObject *attribute,
                     PyObject *const *table, int count) {
    int8_t *known = &cache[(uint32_t)number % GW_TORCH_ENUM_SIZE];
    if (*known == 0) {
        GW_OWNED *object = PyObject_GetAttr(tensor, attribute);
        GW_REQUIRE(object);
        *known = (int8_t)(gw_position_in(table, count, object) + 1);
    }
    return *known == 0 ? count : *known - 1;
}

/* For a function that has the `tensor` that is being inspected. */
#define REFUSE_IF(condition, what)                                                                 \
    GW_RAISE_IF(condition, gw_state.errors.graph,                                                  \
                what " (%R) cannot travel; make it a plain torch.Tensor first", Py_TYPE(tensor))

/* An expanded tensor may claim more elements than 64 bits count. It is not dense then. */
static void measure(gw_tensor_info *info) {
    uint64_t elements = 1;
    uint64_t reach = 1;
    for (uint32_t i = 0; i < info->rank; i++) {
        if (info->sizes[i] == 0) {
            info->dense = true;
            return;
        }
        elements *= (uint64_t)info->sizes[i];
        reach += (uint64_t)(info->sizes[i] - 1) * (uint64_t)info->strides[i];
    }
    info->extent = reach * gw_dtype_size(info->dtype);
    info->dense = elements == reach;
}

static int inspect_memory(PyObject *tensor, bool on_meta, gw_tensor_info *info) {
    void *handle = gw_handle_of(tensor);
    int64_t rank = 0;
    int64_t offset = 0;
    int64_t storage_size = 0;
    REFUSE_IF(gw_state.libtorch.rank(handle, &rank) ||
                  gw_state.libtorch.sizes(handle, &info->sizes) ||
                  gw_state.libtorch.strides(handle, &info->strides) ||
                  gw_state.libtorch.storage_offset(handle, &offset) ||
                  gw_state.libtorch.storage_size(handle, &storage_size),
              "a tensor with no fixed shape");
    info->rank = (uint32_t)rank;
    measure(info);
    if (info->extent == 0 || on_meta) {
        return 0;
    }
    const uint64_t start = (uint64_t)offset * gw_dtype_size(info->dtype);
    const void *data = NULL;
    if (gw_state.libtorch.data(handle, &data) == 0 && (uintptr_t)data > start &&
        start + info->extent <= (uint64_t)storage_size) {
        info->address = (uintptr_t)data;
        info->storage_address = info->address - start;
        return 0;
    }
    const int all_zeros = gw_to_truth(GW_CALL_METHOD(tensor, _is_zerotensor));
    REFUSE_IF(all_zeros == 0, "a tensor whose storage has been freed");
    return all_zeros < 0 ? -1 : 0;
}

/* An `ordinary` tensor is known not to be nested, and to have a storage if it is strided. */
static int inspect(PyObject *tensor, bool ordinary, gw_tensor_info *info) {
    *info = (gw_tensor_info){0};
    REFUSE_IF(!gw_is_plain_tensor(tensor), "a tensor subclass");
    const int nested = ordinary ? 0 : gw_to_truth(GW_GET(tensor, is_nested));
    GW_CHECK(nested);
    REFUSE_IF(nested, "a nested tensor");
    void *handle = gw_handle_of(tensor);
    int32_t scalar_type = 0;
    int32_t layout_number = 0;
    int32_t device_type = 0;
    REFUSE_IF(gw_state.libtorch.dtype(handle, &scalar_type) ||
                  gw_state.libtorch.layout(handle, &layout_number) ||
                  gw_state.libtorch.device_type(handle, &device_type),
              "a tensor of an unknown kind");
    const int dtype = translate(gw_state.dtype_numbers, scalar_type, tensor, gw_state.names.dtype,
                                gw_state.torch.dtypes, GW_DTYPE_COUNT);
    GW_CHECK(dtype);
    const int layout = translate(gw_state.layout_numbers, layout_number, tensor,
                                 gw_state.names.layout, gw_state.torch.layouts, GW_LAYOUT_COUNT);
    GW_CHECK(layout);
    REFUSE_IF(dtype == GW_DTYPE_COUNT, "a quantized tensor, or one of an unknown dtype");
    REFUSE_IF(layout == GW_LAYOUT_COUNT, "a tensor with an opaque layout, such as mkldnn's");
    info->dtype = (gw_dtype)dtype;
    info->layout = (gw_layout)layout;
    info->on_cpu = device_type == gw_state.libtorch.cpu_device();
    if (layout != GW_STRIDED) {
        return 0;
    }
    const int stored = ordinary ? 1 : gw_to_truth(GW_CALL(gw_state.torch.has_storage, tensor));
    GW_CHECK(stored);
    REFUSE_IF(!stored, "a tensor with no storage, as torch.func makes");
    return inspect_memory(tensor, device_type == gw_state.libtorch.meta_device(), info);
}

int gw_inspect_tensor(PyObject *tensor, gw_tensor_info *info) {
    return inspect(tensor, false, info);
}

int gw_inspect_pointwise_result(PyObject *tensor, gw_tensor_info *info) {
    return inspect(tensor, true, info);
}

int gw_try_inspect_tensor(PyObject *tensor, gw_tensor_info *info) {
    return gw_inspect_tensor(tensor, info) == 0 ? 1 : gw_clear_error(gw_state.errors.graph);
}

int gw_requires_grad(PyObject *tensor) {
    if (gw_state.shortcuts.found && gw_is_plain_tensor(tensor)) {
        return gw_state.shortcuts.requires_grad(*(void **)gw_handle_of(tensor));
    }
    return gw_to_truth(GW_GET(tensor, requires_grad));
}

int gw_put_geometry(gw_buffer *buffer, PyObject *tensor) {
    void *handle = gw_handle_of(tensor);
    struct {
        int32_t dtype;
        int32_t layout;
        int64_t rank;
        int64_t offset;
    } head = {0};
    const int64_t *sizes = NULL;
    const int64_t *strides = NULL;
    bool failed = gw_state.libtorch.dtype(handle, &head.dtype) ||
                  gw_state.libtorch.layout(handle, &head.layout) ||
                  gw_state.libtorch.rank(handle, &head.rank) ||
                  gw_state.libtorch.sizes(handle, &sizes);
    if (!failed && head.layout == gw_state.libtorch.strided_layout()) {
        failed = gw_state.libtorch.strides(handle, &strides) ||
                 gw_state.libtorch.storage_offset(handle, &head.offset);
    }
    GW_RAISE_IF(failed, gw_state.errors.graph, "a tensor with no fixed shape cannot travel");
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
    gw_tensor_info first;
    gw_tensor_info second;
    GW_CHECK(gw_inspect_tensor(left, &first));
    GW_CHECK(gw_inspect_tensor(right, &second));
    if (first.layout != GW_STRIDED || second.layout != GW_STRIDED ||
        gw_tensor_signature(&first) != gw_tensor_signature(&second)) {
        return 0;
    }
    const int flags = gw_lazy_flags(left);
    GW_CHECK(flags);
    const int other_flags = gw_lazy_flags(right);
    GW_CHECK(other_flags);
    return flags == other_flags;
}

uint64_t gw_tensor_signature(const gw_tensor_info *info) {
    uint64_t signature = gw_mix(info->address, info->dtype);
    for (uint32_t i = 0; i < info->rank; i++) {
        signature = gw_mix(gw_mix(signature, (uint64_t)info->sizes[i]), (uint64_t)info->strides[i]);
    }
    return signature;
}

int gw_version_of(PyObject *tensor, int64_t *version) {
    *version = -1;
    const bool failed = tensor != Py_None && gw_to_integer(GW_GET(tensor, _version), version) < 0;
    /* An inference tensor has no version, and no history either. */
    return failed ? gw_clear_error(PyExc_RuntimeError) : 0;
}

PyObject *gw_dtype_object(gw_dtype number) {
    PyObject *dtype = gw_state.torch.dtypes[number];
    GW_RAISE_IF_OR_NULL(dtype == Py_None, gw_state.errors.graph,
                        "this version of torch has no dtype %s", gw_dtype_name(number));
    return Py_NewRef(dtype);
}
