/* The copy's inner loop, with one kernel for each instruction set. All give the same bytes. */
#ifndef KVFERRY_KERNELS_H
#define KVFERRY_KERNELS_H

#include <stddef.h>

/* Copies `length` bytes at any alignment. `ahead` points to as many bytes that will be copied
 * soon. The kernel prefetches them, and never dereferences that pointer. */
typedef void CopyPiece(char *target, const char *source, size_t length, const char *ahead);

typedef struct {
    const char *name;
    CopyPiece *copy;
} Kernel;

enum { MAX_KERNELS = 4 };

/* Prefetching into L2 rather than L1 makes a gather of 4 KiB pieces a fifth faster. */
enum { INTO_L2 = 2 };

/* Lists the kernels that this processor can run, fastest first, and returns how many. */
size_t find_kernels(Kernel kernels[MAX_KERNELS]);

/* Prefetches enough cache lines to start the CPU's own prefetcher. `source` is only a hint. */
void start_prefetch(const char *source);

/* Makes what the kernels stored on this thread visible to all others. */
void finish_stores(void);

#endif
