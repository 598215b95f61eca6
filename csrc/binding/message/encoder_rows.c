/* Turns an object's tensors into rows of an encoder's tables. */
#include "binding/message/encoder.h"

#include "binding/program/program.h"

/* One str for each device, so that the planner can compare pointers. */
static int name_device(gw_encoder *self, PyObject *device, gw_bytes *name) {
    GW_OWNED *text = Py_XNewRef(PyDict_GetItem(self->cache, device));
    if (text == NULL) {
        GW_REQUIRE(text = PyObject_Str(device));
        GW_CHECK(PyDict_SetItem(self->cache, device, text));
    }
    return PyUnicode_CompareWithASCIIString(text, "cpu") == 0 ? 0 : gw_text_of(text, name);
}

static int push_row(gw_encoder *self, gw_tensor description, gw_source source, uint32_t *row) {
    *row = (uint32_t)self->tables.tensors.count;
    GW_RAISE_IF(self->head.size > 0, PyExc_RuntimeError, "the encoder is already sealed");
    if (!GW_PUSH(self->entries) || !GW_PUSH(self->sources) || !GW_PUSH(self->tables.tensors)) {
        self->entries.count = *row;
        self->sources.count = *row;
        return gw_no_memory();
    }
    self->tables.tensors.items[*row] = description;
    self->sources.items[*row] = source;
    return 0;
}

static int push_numbers(gw_encoder *self, const int64_t *numbers, size_t count) {
    int64_t *place = GW_EXTEND(self->tables.numbers, count);
    GW_REQUIRE_MEMORY(place);
    if (numbers != NULL && count > 0) {
        memcpy(place, numbers, count * sizeof *place);
    }
    return 0;
}

static int push_sequence(gw_encoder *self, PyObject *sequence, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        int64_t number = 0;
        GW_CHECK(gw_to_integer(PySequence_GetItem(sequence, i), &number));
        GW_CHECK(push_numbers(self, &number, 1));
    }
    return 0;
}

/* Starts a description with its sizes. */
static int describe_sizes(gw_encoder *self, PyObject *sizes, gw_tensor *description) {
    const Py_ssize_t rank = PySequence_Size(sizes);
    GW_CHECK(rank);
    description->rank = (uint32_t)rank;
    description->sizes = (uint32_t)self->tables.numbers.count;
    return push_sequence(self, sizes, rank);
}

static int add_values(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row);

static int add_sparse(gw_encoder *self, PyObject *tensor, const gw_tensor_info *info, gw_role role,
                      uint32_t *row) {
    GW_OWNED *taken_apart = GW_CALL(gw_state.torch.sparse_parts, tensor);
    GW_REQUIRE(taken_apart);
    gw_SparseParts sparse;
    GW_CHECK(GW_UNPACK(SparseParts, taken_apart, &sparse));
    gw_tensor description = {.flags = sparse.is_coalesced == Py_True ? GW_TENSOR_COALESCED : 0,
                             .dtype = info->dtype,
                             .layout = info->layout};
    for (unsigned i = 0; i < gw_layout_parts(info->layout); i++) {
        PyObject *part = PyTuple_GetItem(sparse.parts, i);
        GW_REQUIRE(part);
        GW_CHECK(add_values(self, part, role, &description.parts[i]));
    }
    GW_CHECK(describe_sizes(self, sparse.shape, &description));
    return push_row(self, description, (gw_source){.role = role}, row);
}

static int add_strided(gw_encoder *self, PyObject *tensor, const gw_tensor_info *info, gw_role role,
                       uint32_t *row) {
    const int flags = gw_lazy_flags(tensor);
    GW_CHECK(flags);
    const gw_tensor description = {.flags = (uint32_t)flags,
                                   .dtype = info->dtype,
                                   .rank = info->rank,
                                   .sizes = (uint32_t)self->tables.numbers.count};
    GW_CHECK(push_numbers(self, info->sizes, info->rank));
    GW_CHECK(push_numbers(self, info->strides, info->rank));
    gw_source source = {
        .address = info->address, .storage_address = info->storage_address, .role = role};
    if (!info->on_cpu) {
        GW_OWNED *device = GW_GET(tensor, device);
        GW_REQUIRE(device);
        GW_CHECK(name_device(self, device, &source.device));
    }
    return push_row(self, description, source, row);
}

static int note_lazy_storage(gw_encoder *self, uint32_t row) {
    int64_t storage = 0;
    GW_CHECK(gw_to_integer(GW_CALL(gw_state.torch.lazy_storage_id, self->entries.items[row].tensor),
                           &storage));
    self->sources.items[row].lazy_storage = (uintptr_t)storage;
    return 0;
}

static int add_row(gw_encoder *self, PyObject *tensor, gw_role role, gw_map *map, uint32_t *row) {
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(tensor, &info));
    role = (PyObject *)Py_TYPE(tensor) == gw_state.torch.Parameter ? GW_ROLE_WEIGHT : role;
    GW_CHECK(info.layout == GW_STRIDED ? add_strided(self, tensor, &info, role, row)
                                       : add_sparse(self, tensor, &info, role, row));
    self->entries.items[*row].tensor = Py_NewRef(tensor);
    if (info.address != 0) {
        const uint32_t first = gw_map_get(&self->memories, info.storage_address);
        if (first == GW_NO_INDEX) {
            GW_CHECK(gw_remember(&self->memories, info.storage_address, *row));
        } else {
            self->roots_share |= map == &self->identities;
            GW_CHECK(note_lazy_storage(self, first));
            GW_CHECK(note_lazy_storage(self, *row));
        }
    }
    return map == NULL ? 0 : gw_remember(map, (uintptr_t)tensor, *row);
}

static int autograd_flags(PyObject *tensor) {
    const int is_parameter = (PyObject *)Py_TYPE(tensor) == gw_state.torch.Parameter;
    const int requires_grad = gw_to_truth(GW_GET(tensor, requires_grad));
    GW_CHECK(requires_grad);
    const int is_leaf = requires_grad ? gw_to_truth(GW_GET(tensor, is_leaf)) : 1;
    if (is_leaf < 0 && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        PyErr_SetString(gw_state.errors.graph,
                        "autograd refuses to use this view, because its base was "
                        "changed in place after the view was made");
    }
    GW_CHECK(is_leaf);
    if (is_leaf) {
        return (requires_grad ? GW_TENSOR_REQUIRES_GRAD : 0) |
               (is_parameter ? GW_TENSOR_PARAMETER : 0);
    }
    const int retains = gw_to_truth(GW_GET(tensor, retains_grad));
    GW_CHECK(retains);
    return GW_TENSOR_HISTORY | (retains ? GW_TENSOR_RETAINS_GRAD : 0);
}

int gw_set_grad(gw_encoder *self, uint32_t row, PyObject *grad) {
    uint32_t grad_row = 0;
    GW_CHECK(gw_add_root(self, grad, GW_ROLE_GRADIENT, &grad_row));
    self->tables.tensors.items[row].flags |= GW_TENSOR_HAS_GRAD;
    self->tables.tensors.items[row].grad = grad_row;
    return 0;
}

static int add_grad(gw_encoder *self, uint32_t row) {
    const uint32_t flags = self->tables.tensors.items[row].flags;
    if (!self->sends_grads || ((flags & GW_TENSOR_HISTORY) && !(flags & GW_TENSOR_RETAINS_GRAD)) ||
        gw_map_get(&self->gradless, (uintptr_t)self->entries.items[row].tensor) != GW_NO_INDEX) {
        return 0;
    }
    GW_OWNED *grad = GW_GET(self->entries.items[row].tensor, grad);
    GW_REQUIRE(grad);
    if (grad == Py_None) {
        return 0;
    }
    const int has_graph = gw_to_truth(GW_GET(grad, requires_grad));
    GW_CHECK(has_graph);
    GW_RAISE_IF(has_graph && !self->entries.items[row].is_root &&
                    gw_map_get(&self->identities, (uintptr_t)grad) == GW_NO_INDEX,
                gw_state.errors.graph,
                "the .grad of a leaf under the graph has a graph of its own, from "
                "create_graph=True; put that leaf in the object, or pass grads=False");
    return gw_set_grad(self, row, grad);
}

/* Returns 1 if the row is new. */
static int add_identity(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row) {
    *row = gw_map_get(&self->identities, (uintptr_t)tensor);
    if (*row != GW_NO_INDEX) {
        return 0;
    }
    GW_CHECK(add_row(self, tensor, role, &self->identities, row));
    const int flags = autograd_flags(tensor);
    GW_CHECK(flags);
    self->tables.tensors.items[*row].flags |= (uint32_t)flags;
    GW_OWNED *attributes = PyObject_GenericGetDict(tensor, NULL);
    GW_REQUIRE(attributes);
    GW_CHECK(PyDict_Size(attributes) > 0 ? gw_set_row(self->with_attributes, *row, tensor) : 0);
    return 1;
}

int gw_add_root(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row) {
    const int is_new = add_identity(self, tensor, role, row);
    GW_CHECK(is_new);
    self->entries.items[*row].is_root = true;
    return is_new ? add_grad(self, *row) : 0;
}

int gw_add_leaf(gw_encoder *self, PyObject *tensor, uint32_t *row) {
    const int is_new = add_identity(self, tensor, GW_ROLE_INPUT, row);
    GW_CHECK(is_new);
    self->sources.items[*row].keeps_strides = true;
    return is_new ? add_grad(self, *row) : 0;
}

/* The base of roots that are views. Unless it is a root too, none of its bytes are sent for it. */
PyObject *gw_encoder_add_base(gw_encoder *self, PyObject *tensor) {
    uint32_t row = gw_map_get(&self->identities, (uintptr_t)tensor);
    if (row == GW_NO_INDEX) {
        const int requires_grad = gw_to_truth(GW_GET(tensor, requires_grad));
        GW_CHECK_OR_NULL(requires_grad);
        /* This row has no bytes, so it stays out of `identities`: if the base is also a leaf, the
         * graph has to add another row that has them. */
        GW_CHECK_OR_NULL(add_row(self, tensor, GW_ROLE_VALUE, NULL, &row));
        self->sources.items[row].hollow = true;
        self->tables.tensors.items[row].flags |= requires_grad ? GW_TENSOR_HISTORY : 0;
    }
    return PyLong_FromLong(row);
}

static int add_values(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row) {
    *row = gw_map_get(&self->identities, (uintptr_t)tensor);
    /* A constant must not require grad in replay. A root's row does not yet, but a leaf's does. */
    if (*row == GW_NO_INDEX || (self->tables.tensors.items[*row].flags & GW_TENSOR_REQUIRES_GRAD)) {
        *row = gw_map_get(&self->constants, (uintptr_t)tensor);
    }
    return *row != GW_NO_INDEX ? 0 : add_row(self, tensor, role, &self->constants, row);
}

int gw_add_constant(gw_encoder *self, PyObject *tensor, gw_role role, gw_token *term) {
    uint32_t row = 0;
    GW_CHECK(add_values(self, tensor, role, &row));
    self->sources.items[row].keeps_strides = true;
    *term = gw_tensor_term(row);
    return 0;
}

int gw_add_zeros(gw_encoder *self, PyObject *sizes, PyObject *strides, PyObject *dtype,
                 PyObject *device, gw_token *term) {
    GW_OWNED *key = Py_BuildValue("NOOO", PySequence_Tuple(sizes), strides, dtype, device);
    GW_REQUIRE(key);
    PyObject *known = PyDict_GetItemWithError(self->cache, key);
    if (known != NULL) {
        *term = gw_tensor_term((uint32_t)PyLong_AsUnsignedLong(known));
        return 0;
    }
    GW_REQUIRE(!PyErr_Occurred());
    const int number = gw_position_in(gw_state.torch.dtypes, GW_DTYPE_COUNT, dtype);
    GW_RAISE_IF(number < 0, gw_state.errors.graph, "a tensor of dtype %S cannot travel", dtype);
    gw_tensor description = {.dtype = (gw_dtype)number};
    GW_CHECK(describe_sizes(self, sizes, &description));
    GW_CHECK(strides == Py_None ? push_numbers(self, NULL, description.rank)
                                : push_sequence(self, strides, description.rank));
    gw_source source = {.role = GW_ROLE_SAVED};
    GW_CHECK(name_device(self, device, &source.device));
    uint32_t row = 0;
    GW_CHECK(push_row(self, description, source, &row));
    *term = gw_tensor_term(row);
    GW_OWNED *value = PyLong_FromUnsignedLong(row);
    return value == NULL ? -1 : PyDict_SetItem(self->cache, key, value);
}

static int put_tensor(gw_term_writer *writer, PyObject *value) {
    if (!gw_is_tensor(value)) {
        return 0;
    }
    /* A subclass whose values are elsewhere, as a remote tensor's are, travels as those values.
     * Any other is an object, for Python to take apart. */
    GW_OWNED *local = NULL;
    if (!gw_is_plain_tensor(value)) {
        if (!PyObject_HasAttr((PyObject *)Py_TYPE(value),
                              GW_MEMBER(TensorOnServer, _local_value))) {
            return 0;
        }
        GW_REQUIRE(value = local = GW_INVOKE_NO_ARGS(value, TensorOnServer, _local_value));
    }
    uint32_t row = 0;
    GW_CHECK(gw_add_root(writer->context, value, GW_ROLE_VALUE, &row));
    gw_put_tagged(writer->out, GW_TERM_TENSOR, row);
    return 1;
}

int gw_add_object(gw_encoder *self, PyObject *value, PyObject *reduce, PyObject *path) {
    gw_term_writer writer = {.out = &self->object,
                             .put_other = put_tensor,
                             .context = self,
                             .reduce = reduce,
                             .path = path};
    return gw_write_object(&writer, value);
}
