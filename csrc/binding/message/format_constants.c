/* Gives Python the format's flags, section numbers, sizes and codecs. */
#include "binding/message/reader.h"

int gw_format_constants_init(PyObject *module) {
    GW_EXPORT(TENSOR_REQUIRES_GRAD);
    GW_EXPORT(TENSOR_HISTORY);
    GW_EXPORT(TENSOR_PARAMETER);
    GW_EXPORT(TENSOR_RETAINS_GRAD);
    GW_EXPORT(TENSOR_FROZEN);
    GW_EXPORT(TENSOR_CONJUGATE);
    GW_EXPORT(TENSOR_NEGATIVE);
    GW_EXPORT(TENSOR_COALESCED);
    GW_EXPORT(TENSOR_GRAD_DTYPE);
    GW_EXPORT(TENSOR_HAS_GRAD);
    GW_EXPORT(NAME_FROM_MODEL);
    GW_EXPORT(NAME_ALIAS);
    GW_EXPORT(SECTION_OBJECT);
    GW_EXPORT(SECTION_GRAPH);
    GW_EXPORT(SECTION_NOTES);
    GW_CHECK(PyModule_AddIntConstant(module, "NO_ROW", (int32_t)GW_NO_INDEX));
    GW_EXPORT(HEADER_SIZE);
    GW_EXPORT(SIGNATURE_SIZE);
    GW_EXPORT(CHECKSUM_SIZE);
    GW_OWNED *no_id = gw_bytes_from((gw_bytes){(uint8_t[GW_ID_SIZE]){0}, GW_ID_SIZE});
    GW_CHECK(PyModule_AddObjectRef(module, "NO_ID", no_id));
    GW_OWNED *codecs = PyList_New(0);
    GW_REQUIRE(codecs);
    for (gw_codec codec = 0; codec < GW_CODEC_COUNT; codec++) {
        PyObject *is_lossy = gw_codecs[codec].is_lossy ? Py_True : Py_False;
        GW_CHECK(gw_append(codecs, Py_BuildValue("sO", gw_codecs[codec].name, is_lossy)));
    }
    return PyModule_AddObjectRef(module, "CODECS", codecs);
}
