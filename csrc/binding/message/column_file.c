/* Reads any part of a message's data from a file, and verifies the chunks that it lies in. */
#include "binding/message/column.h"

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

int gw_stamp_of(int descriptor, uint64_t *stamp) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    *stamp = gw_mix((uint64_t)status.st_mtim.tv_sec, (uint64_t)status.st_mtim.tv_nsec);
    return 0;
}

/* Notes where the message begins in its file, and reads and verifies its trailer. */
PyObject *gw_message_locate(gw_message *self, PyObject *arguments) {
    int descriptor = 0;
    unsigned long long position = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "iK", &descriptor, &position));
    const gw_header *header = &self->header;
    const uint64_t size = gw_trailer_size(header);
    self->consumed = true;
    gw_file_release(&self->file); /* Its buffer is larger than all else that a store keeps. */
    self->data_position = position + GW_HEADER_SIZE + header->metadata_size;
    GW_CHECK_OR_NULL(
        read_file(descriptor, self->data_position + header->data_size, size, self->trailer));
    GW_CHECK_OR_NULL(GW_RUN(gw_trailer_check, header, self->trailer, self->trailer));
    GW_RETURN_IF(!GW_EXTEND(self->verified, gw_chunk_count(header)), PyErr_NoMemory());
    GW_RETURN_IF(!GW_EXTEND(self->pieces, self->metadata.tables.blocks.count), PyErr_NoMemory());
    return Py_BuildValue("II", header->metadata_checksum,
                         gw_crc32c(0, self->trailer, size - GW_CHECKSUM_SIZE));
}

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see that GW_SCOPED frees. */
/* Continues a checksum over bytes of the data that the caller did not ask for. */
static int add_to_checksum(const gw_row_reader *reader, uint64_t start, uint64_t end,
                           uint32_t *checksum) {
    GW_SCOPED uint8_t *bytes = malloc(SCRATCH_SIZE);
    GW_REQUIRE_MEMORY(bytes);
    for (; start < end; start += SCRATCH_SIZE) {
        const uint64_t size = gw_min(end - start, SCRATCH_SIZE);
        GW_CHECK(
            read_file(reader->descriptor, reader->message->data_position + start, size, bytes));
        *checksum = gw_crc32c(*checksum, bytes, size);
    }
    return 0;
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */

/* `bytes` holds the data from `start` to `end`, so only the rest of the chunk is read. */
static int verify_chunk(const gw_row_reader *reader, uint64_t chunk, uint64_t start, uint64_t end,
                        const uint8_t *bytes) {
    const gw_message *message = reader->message;
    const uint64_t chunk_start = chunk * GW_CHUNK_SIZE;
    const uint64_t chunk_end = gw_min(chunk_start + GW_CHUNK_SIZE, message->header.data_size);
    const uint64_t from = gw_max(start, chunk_start);
    const uint64_t to = gw_min(end, chunk_end);
    uint32_t checksum = 0;
    GW_CHECK(add_to_checksum(reader, chunk_start, from, &checksum));
    checksum = gw_crc32c(checksum, bytes + (from - start), to - from);
    GW_CHECK(add_to_checksum(reader, to, chunk_end, &checksum));
    const unsigned long long position = message->data_position;
    GW_RAISE_IF(
        memcmp(&checksum, message->trailer + (chunk * GW_CHECKSUM_SIZE), GW_CHECKSUM_SIZE) != 0,
        gw_state.errors.format,
        "the file is damaged, or was overwritten after it was opened: the tensor data "
        "in bytes %llu to %llu fails its checksum",
        position + chunk_start, position + chunk_end);
    message->verified.items[chunk] = reader->stamp;
    return 0;
}

int gw_read_data(const gw_row_reader *reader, uint64_t start, uint64_t size, uint8_t *target) {
    const gw_message *message = reader->message;
    GW_CHECK(read_file(reader->descriptor, message->data_position + start, size, target));
    for (uint64_t chunk = start / GW_CHUNK_SIZE; chunk * GW_CHUNK_SIZE < start + size; chunk++) {
        if (message->verified.items[chunk] != reader->stamp) {
            GW_CHECK(verify_chunk(reader, chunk, start, start + size, target));
        }
    }
    return 0;
}
