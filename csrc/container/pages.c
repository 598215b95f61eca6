#include "container/pages.h"

#include "base/array.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

/* These are Linux's numbers. It has had the last three since 5.4, 5.14 and 6.1, and headers lag. An
 * older kernel refuses them. */
enum {
    ADVICE_HUGE = 14,
    ADVICE_NOT_HUGE = 15,
    ADVICE_PAGE_OUT = 21,
    ADVICE_POPULATE = 23,
    ADVICE_COLLAPSE = 25,
};

enum {
    SMALL_PAGE_SIZE = 4 << 10,
    HUGE_PAGE_SIZE = 2 << 20,
    /* Spans this close count as one range. What lies between belongs to the heap. */
    LARGEST_GAP = 64 << 10,
    LARGER_THAN_CACHE = 32 << 20,
};

typedef struct {
    uint8_t *start;
    uint8_t *end;
} range;

static size_t size_of(range memory) {
    return (size_t)(memory.end - memory.start);
}

/* The whole pages inside a range. */
static range pages_within(range memory, size_t page_size) {
    const size_t lead = gw_min(-(uintptr_t)memory.start % page_size, size_of(memory));
    uint8_t *start = memory.start + lead;
    return (range){start, start + ((size_of(memory) - lead) / page_size * page_size)};
}

#if defined(__linux__)
static const bool takes_advice = true;
#else
static const bool takes_advice = false;
#endif

static void advise(range pages, int advice) {
    if (takes_advice && size_of(pages) > 0) {
        (void)madvise(pages.start, size_of(pages), advice);
    }
}

void gw_prefer_huge_pages(void *memory, size_t size) {
    advise(pages_within((range){memory, (uint8_t *)memory + size}, HUGE_PAGE_SIZE), ADVICE_HUGE);
}

void gw_avoid_huge_pages(void *memory, size_t size) {
    if (size >= HUGE_PAGE_SIZE) {
        const range whole = {memory, (uint8_t *)memory + size};
        advise(pages_within(whole, (size_t)sysconf(_SC_PAGESIZE)), ADVICE_NOT_HUGE);
    }
}

void gw_page_out(void *memory, size_t size) {
    const range whole = {memory, (uint8_t *)memory + size};
    advise(pages_within(whole, (size_t)sysconf(_SC_PAGESIZE)), ADVICE_PAGE_OUT);
}

void gw_trim_heap(void) {
#if defined(__GLIBC__)
    (void)malloc_trim(0);
#endif
}

/* How many of the pages, which take no more than a huge page, the process has touched. */
static size_t touched_size(range pages) {
    const size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char flags[HUGE_PAGE_SIZE / SMALL_PAGE_SIZE];
    if (mincore(pages.start, size_of(pages), (void *)flags) != 0) {
        return size_of(pages);
    }
    size_t touched = 0;
    for (size_t i = 0; i < size_of(pages) / page_size; i++) {
        touched += (flags[i] & 1) * page_size;
    }
    return touched;
}

/* Small pages cost less when they are asked for together. */
static void populate(range memory) {
    const range pages = pages_within(memory, (size_t)sysconf(_SC_PAGESIZE));
    if (size_of(pages) >= LARGEST_GAP && touched_size(pages) < size_of(pages) / 2) {
        advise(pages, ADVICE_POPULATE);
    }
}

/* The kernel collapses pages even if the administrator has turned huge pages off, so this reads
 * that setting first. */
static bool may_collapse(void) {
    char setting[64] = "";
    FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
    if (file == NULL) {
        return false;
    }
    const bool is_read = fgets(setting, sizeof setting, file) != NULL;
    (void)fclose(file);
    return is_read && strstr(setting, "[never]") == NULL;
}

/* Returns how much of the range's huge pages the process had touched. */
static size_t prepare(range memory, bool collapses) {
    size_t reused = 0;
    const range huge = pages_within(memory, HUGE_PAGE_SIZE);
    advise(huge, ADVICE_HUGE);
    for (uint8_t *start = huge.start; start < huge.end; start += HUGE_PAGE_SIZE) {
        /* Where malloc has written a header, the kernel has already chosen small pages. */
        const range page = {start, start + HUGE_PAGE_SIZE};
        const size_t touched = touched_size(page);
        reused += touched;
        if (touched > 0 && touched < HUGE_PAGE_SIZE / 2 &&
            (!collapses || madvise(start, HUGE_PAGE_SIZE, ADVICE_COLLAPSE) != 0)) {
            advise(page, ADVICE_POPULATE);
        }
    }
    populate((range){memory.start, huge.start});
    populate((range){huge.end, memory.end});
    return reused;
}

static int compare_starts(const void *left, const void *right) {
    const uintptr_t first = (uintptr_t)((const range *)left)->start;
    const uintptr_t second = (uintptr_t)((const range *)right)->start;
    return (first > second) - (first < second);
}

bool gw_prefer_huge_pages_under(const gw_data *data) {
    const bool is_worth_it = takes_advice && data->size >= HUGE_PAGE_SIZE;
    GW_SCOPED range *ranges = is_worth_it ? gw_allocate(data->span_count, sizeof *ranges) : NULL;
    if (ranges == NULL) {
        return false;
    }
    size_t count = 0;
    for (size_t i = 0; i < data->span_count; i++) {
        const gw_span *span = &data->spans[i];
        if (span->relay == NULL) {
            ranges[count++] = (range){span->memory, span->memory + span->size};
        }
    }
    qsort(ranges, count, sizeof *ranges, compare_starts);
    const bool collapses = count > 1 && may_collapse();
    size_t reused = 0;
    for (size_t next = 0; next < count;) {
        range joined = ranges[next++];
        for (; next < count && (uintptr_t)ranges[next].start <= (uintptr_t)joined.end + LARGEST_GAP;
             next++) {
            joined.end = ranges[next].end;
        }
        reused += prepare(joined, collapses);
    }
    return reused >= LARGER_THAN_CACHE && reused >= data->size / 2;
}
