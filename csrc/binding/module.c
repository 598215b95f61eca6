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
#include "binding/lifter/lifter.h"
#include "binding/message/message.h"
#include "binding/modules/modules.h"
#include "binding/program/program.h"
#include "binding/python/python.h"
#include "binding/recorder/recorder.h"
#include "binding/remote/remote.h"
#include "binding/torch/torch.h"

static PyMethodDef functions[] = {
    GW_METHOD(gw_py, create_rings, METH_VARARGS,
              "Returns the descriptor of shared memory for a channel's two directions, or -1."),
    GW_METHOD(gw_py, memory_of, METH_O,
              "Returns a writable memoryview of a dense CPU tensor's bytes."),
    GW_METHOD(gw_py, checksum_of, METH_O, "Returns the CRC32C of a dense CPU tensor's bytes."),
    GW_METHOD(gw_py, page_out, METH_O,
              "Lets the system take back a dense CPU tensor's pages. Its values stay as they are."),
    GW_METHOD(gw_py, prefer_huge_pages, METH_O,
              "For a dense CPU tensor that is new, and about to be filled."),
    GW_METHOD(gw_py, trim_heap, METH_NOARGS, "Returns freed memory to the system."),
    GW_METHOD(gw_py, pack_mask, METH_VARARGS,
              "Sets a bit of the mask for each element that is not zero."),
    GW_METHOD(gw_py, expand_mask, METH_VARARGS,
              "Writes `one` to each element whose bit is set, and zero to the others."),
    GW_METHOD(gw_py, set_node_layout, METH_VARARGS,
              "Tells the extension where a node's hooks lie in memory."),
    GW_METHOD(gw_py, free_in_steps, METH_O,
              "Keeps a node that Python has seen from being freed by deep recursion."),
    GW_METHOD(gw_py, open_device, METH_VARARGS, "Returns a GPU's handle and its capability."),
    GW_METHOD(gw_py, load_kernels, METH_VARARGS, "Loads the codecs' kernels onto a GPU."),
    GW_METHOD(gw_py, call_with_outputs, METH_VARARGS,
              "Makes an op's autograd node over outputs that are already known."),
    GW_METHOD(gw_py, list_program, METH_VARARGS, "Returns a program as plain data."),
    GW_METHOD(gw_py, split_planes, METH_VARARGS,
              "Fills a buffer with the byte planes of another's elements."),
    GW_METHOD(gw_py, join_planes, METH_VARARGS,
              "Fills a buffer with the elements whose byte planes another holds."),
    GW_METHOD(gw_py, write_plain_message, METH_VARARGS,
              "Encodes an object without its graph, or returns None if the message is not plain."),
    GW_METHOD(gw_py, read_header, METH_O,
              "Returns a message's size, whether it is signed, and its format version."),
    GW_METHOD(gw_py, write_graph, METH_VARARGS, "Adds the graph under an encoder's tensors."),
    {0},
};

PyMODINIT_FUNC PyInit__C(void) { /* NOLINT(misc-use-internal-linkage): CPython finds it by name. */
    static struct PyModuleDef definition = {
        PyModuleDef_HEAD_INIT,
        .m_name = "gradwire._C",
        .m_doc = "gradwire's extension. It is internal: the public API is what gradwire exports.",
        .m_size = -1,
        .m_methods = functions,
    };
    int (*const parts[])(PyObject *) = {
        gw_state_init,
        gw_files_init,
        gw_channel_init,
        gw_torch_init,
        gw_program_init,
        gw_call_with_outputs_init,
        gw_format_constants_init,
        gw_encoder_init,
        gw_message_init,
        gw_column_init,
        gw_module_trace_init,
        gw_recorder_init,
        gw_lifter_init,
        gw_remote_init,
        gw_handle_table_init,
    };
    GW_OWNED *module = PyModule_Create(&definition);
    for (size_t i = 0; module != NULL && i < GW_COUNT_OF(parts); i++) {
        GW_CHECK_OR_NULL(parts[i](module));
    }
    return gw_steal(&module);
}
