/* Compiles the kernels with NVRTC, from copies of their sources inside this binary. */
#include <stdio.h>

#include "cuda/device.h"

/* Starts a hidden symbol in read-only data. Mach-O spells that in its own way. */
#if defined(__APPLE__)
#define BEGIN_DATA(name)                                                                           \
    ".pushsection __TEXT,__const\n.globl _" name "\n.private_extern _" name "\n_" name ":\n"
#else
#define BEGIN_DATA(name) ".pushsection .rodata\n.globl " name "\n.hidden " name "\n" name ":\n"
#endif

/* Defines `name` as the text of a file. The path is from the folder where the compiler runs. */
#define EMBED(name, path)                                                                          \
    __asm__(BEGIN_DATA(#name) ".incbin \"" path "\"\n.byte 0\n.popsection");                       \
    extern const char(name)[] __attribute__((visibility("hidden")))

EMBED(gw_kernels_source, "csrc/cuda/kernels.cu");
EMBED(gw_threads_source, "csrc/cuda/threads.h");
EMBED(gw_element_source, "csrc/kernels/element.h");
EMBED(gw_dtype_source, "csrc/base/dtype.h");

/* NVRTC has no standard headers. It has the functions that we use of them built in. */
static const char INTEGER_TYPES[] = "#pragma once\n"
                                    "typedef signed char int8_t;\n"
                                    "typedef unsigned char uint8_t;\n"
                                    "typedef unsigned short uint16_t;\n"
                                    "typedef int int32_t;\n"
                                    "typedef unsigned int uint32_t;\n"
                                    "typedef unsigned long long uint64_t;\n";

static const char *const HEADER_NAMES[] = {"cuda/threads.h", "kernels/element.h", "base/dtype.h",
                                           "stdint.h",       "stdbool.h",         "string.h",
                                           "math.h"};
static const char *const HEADERS[] = {
    gw_threads_source, gw_element_source, gw_dtype_source, INTEGER_TYPES, "", "", ""};

/* X(member, symbol, parameters). Each returns an nvrtcResult, which is 0 for success. */
#define NVRTC_FUNCTIONS(X)                                                                         \
    X(create, nvrtcCreateProgram,                                                                  \
      (void **program, const char *source, const char *name, int header_count,                     \
       const char *const *headers, const char *const *header_names))                               \
    X(destroy, nvrtcDestroyProgram, (void **program))                                              \
    X(compile, nvrtcCompileProgram, (void *program, int count, const char *const *options))        \
    X(log_size, nvrtcGetProgramLogSize, (void *program, size_t *size))                             \
    X(log, nvrtcGetProgramLog, (void *program, char *text))                                        \
    X(image_size, nvrtcGetCUBINSize, (void *program, size_t *size))                                \
    X(image, nvrtcGetCUBIN, (void *program, char *image))

typedef struct {
    NVRTC_FUNCTIONS(GW_FUNCTION_MEMBER)
} compiler;

/* Returns the log or the image in new memory, or NULL. */
static char *fetch(void *program, int (*get_size)(void *, size_t *), int (*get)(void *, char *)) {
    size_t size = 0;
    char *bytes = get_size(program, &size) == 0 && size > 0 ? malloc(size) : NULL;
    if (bytes != NULL && get(program, bytes) != 0) {
        free(bytes);
        return NULL;
    }
    return bytes;
}

static gw_status build(const compiler *nvrtc, void *program, int capability, void **image,
                       gw_error *error) {
    /* Machine code rather than PTX, which a driver older than NVRTC would refuse. */
    char architecture[48];
    (void)snprintf(architecture, sizeof architecture, "--gpu-architecture=sm_%d", capability);
    const char *const options[] = {
        architecture,
        "--std=c++17",
        "--device-as-default-execution-space",
        "--define-macro=_Static_assert=static_assert",
        /* The host's arithmetic, to the bit. */
        "--fmad=false",
        "--ftz=false",
        "--prec-div=true",
    };
    const int result = nvrtc->compile(program, GW_COUNT_OF(options), options);
    if (result != 0) {
        char *log = fetch(program, nvrtc->log_size, nvrtc->log);
        gw_set_message(error, "NVRTC error %d for sm_%d: %s", result, capability, log ? log : "");
        free(log);
        return GW_DEVICE;
    }
    *image = fetch(program, nvrtc->image_size, nvrtc->image);
    return *image != NULL ? GW_OK : GW_FAIL(error, GW_DEVICE, "NVRTC gave no machine code");
}

gw_status gw_compile_kernels(const char *nvrtc, int capability, void **image, gw_error *error) {
    static const char *const names[] = {NVRTC_FUNCTIONS(GW_SYMBOL_NAME)};
    compiler library;
    GW_TRY(gw_load_symbols(nvrtc, names, GW_COUNT_OF(names), &library, error));
    void *program;
    const int result = library.create(&program, gw_kernels_source, "kernels.cu",
                                      GW_COUNT_OF(HEADERS), HEADERS, HEADER_NAMES);
    GW_FAIL_IF(result != 0, error, GW_DEVICE, "NVRTC error %d in creating a program", result);
    const gw_status status = build(&library, program, capability, image, error);
    (void)library.destroy(&program);
    return status;
}
