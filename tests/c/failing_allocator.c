/* Linked into the sanitized extension with --wrap, this counts the extension's own allocations and
 * fails a chosen one. Tests reach the two variables through ctypes. */
#include <stdbool.h>
#include <stddef.h>

/* The allocation that takes this from 1 to 0 fails. */
__attribute__((visibility("default"))) _Atomic long allocations_until_failure;
__attribute__((visibility("default"))) _Atomic long live_allocations;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void __real_free(void *memory);

static bool fails(void) {
    if (allocations_until_failure <= 0) {
        return false;
    }
    return --allocations_until_failure == 0;
}

static void *counted(void *memory) {
    live_allocations += memory != NULL;
    return memory;
}

void *__wrap_malloc(size_t size) {
    return fails() ? NULL : counted(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size) {
    return fails() ? NULL : counted(__real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size) {
    if (memory == NULL) {
        return __wrap_malloc(size);
    }
    return fails() ? NULL : __real_realloc(memory, size);
}

void __wrap_free(void *memory) {
    live_allocations -= memory != NULL;
    __real_free(memory);
}
/* NOLINTEND(bugprone-reserved-identifier) */
