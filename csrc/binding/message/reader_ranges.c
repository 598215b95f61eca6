/* Reads any part of a message's data from a file, and verifies each chunk on its first use.
 *
 * The file is read with pread and is not mapped, since a mapped file that shrinks kills the process
 * that reads it. pread has no position, so threads and forked processes can share a descriptor. */
#include "binding/message/reader.h"

#include "kernels/kernels.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum {
    LARGEST_READ = 1 << 26, /* Signals are handled between reads. */
    SCRATCH_SIZE = 1 << 17, /* It stays in the cache between the read and the checksum. */
};

static int read_file(int descriptor, uint64_t position, uint64_t size, uint8_t *target) {
    for (uint64_t done = 0; done < size;) {
        GW_CHECK(PyErr_CheckSignals());
        PyThreadState *thread = PyEval_SaveThread();
        const ssize_t count = pread(descriptor, target + done, gw_min(size - done, LARGEST_READ),
                                    (off_t)(position + done));
        PyEval_RestoreThread(thread);
        GW_RAISE_IF(count == 0, gw_state.errors.format,
                    "the file was truncated after it was opened");
        if (count < 0 && errno != EINTR) {
            PyErr_SetFromErrno(PyExc_OSError);
            return -1;
        }
        done += count < 0 ? 0 : (uint64_t)count;
    }
    return 0;
}

PyObject *gw_message_locate(PyObject *object, PyObject *arguments) {
    gw_message *self = (gw_message *)object;
    const gw_header *header = &self->header;
    int descriptor = 0;
    unsigned long long position = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "iK", &descriptor, &position));
    self->consumed = true;
    gw_file_release(&self->file); /* Its buffer is larger than all else that a store keeps. */
    self->data_position = position + GW_HEADER_SIZE + header->metadata_size;
    const uint64_t size = gw_trailer_size(header);
    GW_CHECK_OR_NULL(
        read_file(descriptor, self->data_position + header->data_size, size, self->trailer));
    GW_CHECK_OR_NULL(GW_RUN(gw_trailer_check, header, self->trailer, self->trailer));
    GW_RETURN_IF(!GW_EXTEND(self->verified, gw_chunk_count(header)), PyErr_NoMemory());
    uint32_t checksum = 0;
    memcpy(&checksum, self->trailer + size - GW_CHECKSUM_SIZE, GW_CHECKSUM_SIZE);
    return Py_BuildValue("II", header->metadata_checksum, checksum);
}

/* Continues a checksum over bytes of the file that the caller did not ask for. */
static int add_to_checksum(int descriptor, uint64_t start, uint64_t end, uint32_t *checksum) {
    GW_OWNED *scratch = PyByteArray_FromStringAndSize(NULL, SCRATCH_SIZE);
    GW_REQUIRE(scratch);
    uint8_t *bytes = (uint8_t *)PyByteArray_AsString(scratch);
    for (; start < end; start += SCRATCH_SIZE) {
        const uint64_t size = gw_min(end - start, SCRATCH_SIZE);
        GW_CHECK(read_file(descriptor, start, size, bytes));
        *checksum = gw_crc32c(*checksum, bytes, size);
    }
    return 0;
}

/* `known` holds the file's bytes from `start` on, so only the rest of the chunk is read. */
static int verify_chunk(const gw_message *self, int descriptor, uint64_t chunk, uint64_t start,
                        gw_bytes known) {
    const unsigned long long chunk_start = self->data_position + (chunk * GW_CHUNK_SIZE);
    const unsigned long long chunk_end =
        gw_min(chunk_start + GW_CHUNK_SIZE, self->data_position + self->header.data_size);
    const uint64_t from = gw_max(start, chunk_start);
    const uint64_t to = gw_min(start + known.size, chunk_end);
    uint32_t checksum = 0;
    GW_CHECK(add_to_checksum(descriptor, chunk_start, from, &checksum));
    checksum = gw_crc32c(checksum, known.data + (from - start), to - from);
    GW_CHECK(add_to_checksum(descriptor, to, chunk_end, &checksum));
    GW_RAISE_IF(memcmp(&checksum, self->trailer + (chunk * GW_CHECKSUM_SIZE), sizeof checksum) != 0,
                gw_state.errors.format,
                "the file is damaged, or was overwritten after it was opened: the tensor data "
                "in bytes %llu to %llu fails its checksum",
                chunk_start, chunk_end);
    return 0;
}

PyObject *gw_message_read_data(PyObject *object, PyObject *arguments) {
    gw_message *self = (gw_message *)object;
    PyObject *file = NULL;
    unsigned long long start = 0;
    PyObject *tensor = NULL;
    unsigned long long offset = 0;
    unsigned long long size = 0;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTuple(arguments, "OKOKK", &file, &start, &tensor, &offset, &size));
    gw_tensor_info info;
    GW_CHECK_OR_NULL(gw_torch_load());
    GW_CHECK_OR_NULL(gw_inspect_pointwise_result(tensor, &info));
    const int descriptor = PyObject_AsFileDescriptor(file);
    GW_CHECK_OR_NULL(descriptor);
    const uint64_t available = self->verified.count > 0 ? self->header.data_size : 0;
    const uint64_t room = info.on_cpu && info.address != 0 ? info.extent : 0;
    uint8_t *target = gw_memory_at(info.address + offset);
    if (target == NULL || start > available || size > available - start || offset > room ||
        size > room - offset) {
        return PyErr_Format(PyExc_ValueError,
                            "expected data of a located message, and room for it");
    }
    struct stat status;
    GW_RETURN_IF(fstat(descriptor, &status) != 0, PyErr_SetFromErrno(PyExc_OSError));
    /* The stamp is never 0, and changes when the file is written to. */
    const uint64_t stamp =
        gw_mix((uint64_t)status.st_mtim.tv_sec, (uint64_t)status.st_mtim.tv_nsec);
    const uint64_t position = self->data_position + start;
    GW_CHECK_OR_NULL(read_file(descriptor, position, size, target));
    for (uint64_t i = start / GW_CHUNK_SIZE; i * GW_CHUNK_SIZE < start + size; i++) {
        if (self->verified.items[i] != stamp) {
            GW_CHECK_OR_NULL(verify_chunk(self, descriptor, i, position, (gw_bytes){target, size}));
            self->verified.items[i] = stamp;
        }
    }
    Py_RETURN_NONE;
}
