/* gradwire._C. Its functions and types are documented in python/gradwire/_C.pyi. */
#include "binding/torch/tensor_memory.h"
#include "binding/python/channel.h"
#include "binding/torch/node_freeing.h"
#include "binding/program/call_with_outputs.h"
#include "binding/lifter/graph.h"
#include "binding/modules/module_trace.h"
#include "binding/program/listing.h"
#include "binding/message/reader.h"
#include "binding/message/plain_messages.h"
#include "binding/remote/remote.h"
#include "binding/torch/torch.h"

PyMODINIT_FUNC PyInit__C(void) { /* NOLINT(misc-use-internal-linkage): CPython finds it by name. */
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gradwire._C",
                                            .m_size = -1};
    int (*const parts[])(PyObject *) = {
        gw_bytes_of_init, gw_channel_init, gw_plain_cuts_init, gw_devices_init, gw_encoder_init,
        gw_files_init,    gw_freeing_init, gw_given_init,      gw_graph_init,   gw_journal_init,
        gw_listing_init,  gw_message_init, gw_nodes_init,      gw_program_init, gw_recorder_init,
        gw_torch_init,    gw_remote_init,
    };
    GW_OWNED *module = gw_common_init() < 0 ? NULL : PyModule_Create(&definition);
    for (size_t i = 0; module != NULL && i < sizeof parts / sizeof parts[0]; i++) {
        if (parts[i](module) < 0) {
            return NULL;
        }
    }
    return gw_steal(&module);
}
