/* Memory aligned to a cache line.
 *
 * A training step asks for the same large blocks as the last one did, and fresh pages cost about as much as the
 * arithmetic that fills them. So freed large blocks wait in a cache of bounded size. Nothing here locks. */
#ifndef MKLPACK_BLOCKS_H
#define MKLPACK_BLOCKS_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { BLOCK_LARGE_BYTES = 64 * 1024 };

/* NULL if there is no memory. A sparse block takes memory only for the pages that get touched. */
void* mp_block_new(size_t bytes, int sparse);
size_t mp_block_bytes(const void* block);
void mp_block_free(void* block);
void mp_block_empty_cache(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
