/* Gives Python the format's flags, section numbers, sizes and codecs. */
#include "binding/message/reader.h"

/* A tuple of the names of all codecs, by their numbers, or of just the lossy ones. */
static int add_codec_names(PyObject *module, const char *name, bool only_lossy) {
    GW_OWNED *names = PyList_New(0);
    GW_REQUIRE(names);
    for (gw_codec codec = 0; codec < GW_CODEC_COUNT; codec++) {
        if (!only_lossy || gw_codec_is_lossy(codec)) {
            GW_CHECK(gw_append(names, PyUnicode_FromString(gw_codec_name(codec))));
        }
    }
    GW_OWNED *tuple = PyList_AsTuple(names);
    return tuple == NULL ? -1 : PyModule_AddObjectRef(module, name, tuple);
}

int gw_format_constants_init(PyObject *module) {
    static const gw_constant constants[] = {
        GW_CONSTANT(TENSOR_REQUIRES_GRAD),
        GW_CONSTANT(TENSOR_HISTORY),
        GW_CONSTANT(TENSOR_PARAMETER),
        GW_CONSTANT(TENSOR_RETAINS_GRAD),
        GW_CONSTANT(TENSOR_FROZEN),
        GW_CONSTANT(TENSOR_CONJUGATE),
        GW_CONSTANT(TENSOR_NEGATIVE),
        GW_CONSTANT(TENSOR_COALESCED),
        GW_CONSTANT(TENSOR_GRAD_DTYPE),
        GW_CONSTANT(TENSOR_HAS_GRAD),
        GW_CONSTANT(NAME_FROM_MODEL),
        GW_CONSTANT(NAME_ALIAS),
        GW_CONSTANT(SECTION_OBJECT),
        GW_CONSTANT(SECTION_GRAPH),
        GW_CONSTANT(SECTION_NOTES),
        GW_CONSTANT(NO_ROW),
        GW_CONSTANT(HEADER_SIZE),
        GW_CONSTANT(ID_SIZE),
        GW_CONSTANT(SIGNATURE_SIZE),
        GW_CONSTANT(CHECKSUM_SIZE),

        {0},
    };
    GW_CHECK(gw_add_constants(module, constants));
    GW_CHECK(add_codec_names(module, "CODEC_NAMES", false));
    return add_codec_names(module, "LOSSY_CODECS", true);
}
