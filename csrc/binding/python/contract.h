/* The names that the extension looks up in Python objects. */
#ifndef GW_BINDING_PYTHON_CONTRACT_H
#define GW_BINDING_PYTHON_CONTRACT_H

/* Interned once, for attribute look-ups on hot paths. */
#define GW_NAMES(X)                                                                                \
    X(_base)                                                                                       \
    X(_handle)                                                                                     \
    X(_input_metadata)                                                                             \
    X(_is_zerotensor)                                                                              \
    X(_local_value)                                                                                \
    X(_op)                                                                                         \
    X(_sequence_nr)                                                                                \
    X(_version)                                                                                    \
    X(cpu)                                                                                         \
    X(detach)                                                                                      \
    X(device)                                                                                      \
    X(dtype)                                                                                       \
    X(grad)                                                                                        \
    X(grad_fn)                                                                                     \
    X(is_conj)                                                                                     \
    X(is_leaf)                                                                                     \
    X(is_neg)                                                                                      \
    X(is_nested)                                                                                   \
    X(layout)                                                                                      \
    X(metadata)                                                                                    \
    X(next_functions)                                                                              \
    X(output_nr)                                                                                   \
    X(readinto)                                                                                    \
    X(rebuild)                                                                                     \
    X(requires_grad)                                                                               \
    X(resizable)                                                                                   \
    X(resolve)                                                                                     \
    X(retains_grad)                                                                                \
    X(shape)                                                                                       \
    X(unpack_hook)                                                                                 \
    X(untyped_storage)                                                                             \
    X(variable)                                                                                    \
    X(write)

/* The names that gradwire._torch must define. */
#define GW_TORCH_OBJECTS(X)                                                                        \
    X(AccumulateGrad)                                                                              \
    X(as_number)                                                                                   \
    X(CPU)                                                                                         \
    X(DETACH)                                                                                      \
    X(Device)                                                                                      \
    X(exclude_key)                                                                                 \
    X(has_storage)                                                                                 \
    X(MEMORY_FORMATS)                                                                              \
    X(Parameter)                                                                                   \
    X(pop_mode)                                                                                    \
    X(push_mode)                                                                                   \
    X(PythonNode)                                                                                  \
    X(sequence_number)                                                                             \
    X(set_frame_hook)                                                                              \
    X(Size)                                                                                        \
    X(Tensor)                                                                                      \
    X(VIEW_KEY)

/* And those of gradwire.storages. */
#define GW_STORAGE_FUNCTIONS(X)                                                                    \
    X(aligned_copy)                                                                                \
    X(allocate)                                                                                    \
    X(allocate_on)                                                                                 \
    X(empty_strided)                                                                               \
    X(fingerprint)                                                                                 \
    X(map_bytes)                                                                                   \
    X(pack_block)                                                                                  \
    X(snapshot)                                                                                    \
    X(sparse_parts)                                                                                \
    X(upload)                                                                                      \
    X(view_bytes)

#endif
