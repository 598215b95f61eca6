#include "kernels/kernels.h"

#include "kernels/crc32c.h"
#include "kernels/table.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum {
    MAX_TABLES = 4
};

static gw_kernel_table tables[MAX_TABLES];
static size_t table_count;

/* Adds a table that starts as a copy of the last one. */
static inline void add_table(const char *name, void (*improve)(gw_kernel_table *)) {
    gw_kernel_table *table = &tables[table_count];
    *table = tables[table_count - 1];
    table->name = name;
    improve(table);
    table_count++;
}

static void add_processor_tables(void) {
#if defined(__x86_64__)
    unsigned unused = 0;
    unsigned basic = 0;
    unsigned extended = 0;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid_count(7, 0, &unused, &unused, &extended, &unused);
    if (!(basic & bit_SSE4_2)) {
        return;
    }
    add_table("sse4.2", gw_use_crc_instruction);
    /* Unlike CPUID, the builtin also checks that the system saves the wide registers. */
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !(basic & bit_F16C) || !(basic & bit_POPCNT)) {
        return;
    }
    add_table("avx2", gw_use_vector_loops);
    if ((basic & bit_PCLMUL) && (extended & bit_VPCLMULQDQ)) {
        add_table("avx2+vpclmul", gw_use_vpclmul);
    }
#elif defined(__aarch64__)
    add_table("neon", gw_use_vector_loops);
#if defined(__ARM_FEATURE_CRC32) /* The compiler's target promises it, as every Mac's does. */
    add_table("neon+crc", gw_use_crc_instruction);
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_CRC32) {
        add_table("neon+crc", gw_use_crc_instruction);
    }
#endif
#endif
}

__attribute__((constructor)) static void choose_kernels(void) {
    gw_crc32c_build_tables();
    tables[0] = gw_scalar_kernels;
    table_count = 1;
    add_processor_tables();
}

const gw_kernel_table *gw_kernels_at(size_t index) {
    return index < table_count ? &tables[index] : NULL;
}

const gw_kernel_table *gw_kernels(void) {
    return &tables[table_count - 1];
}

uint32_t gw_crc32c(uint32_t crc, const void *data, size_t size) {
    return ~gw_kernels()->crc32c(~crc, NULL, data, size);
}

uint32_t gw_copy_crc32c(uint32_t crc, void *target, const void *source, size_t size) {
    return ~gw_kernels()->crc32c(~crc, target, source, size);
}

uint32_t gw_copy_crc32c_uncached(uint32_t crc, void *target, const void *source, size_t size) {
    const gw_kernel_table *table = gw_kernels();
    return table->crc32c_uncached != NULL ? ~table->crc32c_uncached(~crc, target, source, size)
                                          : gw_copy_crc32c(crc, target, source, size);
}
