/* The dispatch table. Every implementation gives the same bytes as the scalar one. */
#ifndef GW_KERNELS_TABLE_H
#define GW_KERNELS_TABLE_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    /* Advances the CRC register, and copies to `target` unless that is NULL. */
    uint32_t (*crc32c)(uint32_t state, uint8_t *target, const uint8_t *source, size_t size);
    void (*mask_of)(uint8_t *mask, const uint8_t *elements, size_t count, size_t width);
    void (*mask_expand)(uint8_t *elements, const uint8_t *mask, const uint8_t *one, size_t count,
                        size_t width);
} gw_kernel_table;

extern const gw_kernel_table gw_scalar_kernels;

/* The tables that this processor runs, from the scalar one at 0 to the fastest, then NULL. */
const gw_kernel_table *gw_kernels_at(size_t index);

/* The fastest table. It is chosen when the program or library is loaded. */
const gw_kernel_table *gw_kernels(void);

/* Each overwrites the entries that its instruction set does better. */
void gw_use_sse42(gw_kernel_table *table);
void gw_use_avx2(gw_kernel_table *table);
void gw_use_vpclmul(gw_kernel_table *table);
void gw_use_neon(gw_kernel_table *table);
void gw_use_arm_crc(gw_kernel_table *table);

#endif
