/* gradwire._C, the only part of csrc that knows Python. python/gradwire/_C.pyi has its
 * signatures.
 *
 * Each folder here is a subsystem, and other folders include only the header that has its name,
 * which opens with how it works. Each uses only those above it:
 *
 *   python/     references, errors, the extension's state, files and the link's channel
 *   torch/      tensors, autograd nodes and GPUs
 *   program/    terms, programs and replay
 *   message/    the encoder and the reader
 *   modules/    which module made each op and node
 *   recorder/   logs a forward pass, and a whole step
 *   lifter/     writes a backward graph, with or without a recorder's log
 *   remote/     queues the ops on remote tensors, and runs them on a server */
#include "base/checked.h"
#include "binding/lifter/lifter.h"
#include "binding/message/message.h"
#include "binding/modules/modules.h"
#include "binding/program/program.h"
#include "binding/python/python.h"
#include "binding/recorder/recorder.h"
#include "binding/remote/remote.h"
#include "binding/torch/torch.h"

PyMODINIT_FUNC PyInit__C(void) { /* NOLINT(misc-use-internal-linkage): CPython finds it by name. */
    static struct PyModuleDef definition = {
        PyModuleDef_HEAD_INIT,
        .m_name = "gradwire._C",
        .m_doc = "gradwire's extension. It is internal: the public API is what gradwire exports.",
        .m_size = -1,
    };
    int (*const parts[])(PyObject *) = {
        gw_state_init,
        gw_named_tuples_init,
        gw_files_init,
        gw_channel_init,
        gw_torch_init,
        gw_tensor_memory_init,
        gw_nodes_init,
        gw_node_freeing_init,
        gw_devices_init,
        gw_program_init,
        gw_call_with_outputs_init,
        gw_listing_init,
        gw_format_constants_init,
        gw_byte_planes_init,
        gw_encoder_init,
        gw_message_init,
        gw_plain_messages_init,
        gw_column_init,
        gw_module_trace_init,
        gw_recorder_init,
        gw_lifter_init,
        gw_remote_init,
        gw_handle_table_init,
    };
    GW_OWNED *module = PyModule_Create(&definition);
    for (size_t i = 0; module != NULL && i < GW_COUNT_OF(parts); i++) {
        if (parts[i](module) < 0) {
            return NULL;
        }
    }
    return gw_steal(&module);
}
