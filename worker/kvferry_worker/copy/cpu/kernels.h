/* The innermost copy, once for each instruction set. All give the same bytes. */
#ifndef KVFERRY_KERNELS_H
#define KVFERRY_KERNELS_H

#include <stddef.h>

/* Copies `length` bytes at any alignment. `ahead` is where as many will be read from a little
 * later: a hint that is never dereferenced. */
typedef void CopyPiece(char *target, const char *source, size_t length, const char *ahead);

typedef struct {
    const char *name;
    CopyPiece *copy;
} Kernel;

enum { MAX_KERNELS = 4 };

/* Lists the kernels that this processor can run, fastest first, and returns how many. */
size_t find_kernels(Kernel kernels[MAX_KERNELS]);

/* Asks for enough lines that the processor reads on by itself. `source` is only a hint. */
void start_reading(const char *source);

/* Makes what the kernels stored on this thread visible to all others. */
void finish_stores(void);

#endif
