/* Page faults are most of a large copy's cost, and huge pages spare nearly all of them. This is
 * advice to the kernel about memory that is about to be filled, or has had its use, and changes no
 * byte. Only Linux takes it. */
#pragma once

#include "container/data.h"

void gw_prefer_huge_pages(void *memory, size_t size);

/* For memory of which little will be touched, where each stray byte would cost a huge page. */
void gw_avoid_huge_pages(void *memory, size_t size);

/* For memory that will not be read soon, such as part of a mapped file. */
void gw_page_out(void *memory, size_t size);

/* Returns to the system what malloc holds of freed memory. */
void gw_trim_heap(void);

/* For spans in many allocations. Most tensors of a model are smaller than a huge page, but malloc
 * puts them side by side, so that together they fill some. This commits memory at once, so
 * it is not for sizes that a peer has only claimed.
 *
 * Returns whether the spans are cold: large, and mostly memory that malloc has used before. Fresh
 * pages are not, since the kernel zeroes each through the cache just before it is filled. */
bool gw_prefer_huge_pages_under(const gw_data *data);
