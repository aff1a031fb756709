/* The copy kernels. kernels.h describes each function. */
#include "kernels.h"

#include <stdint.h>
#include <string.h>

enum { CACHE_LINE = 64 };

static void copy_portable(char *target, const char *source, size_t length, const char *ahead) {
    size_t at = 0;
    for (; at + CACHE_LINE <= length; at += CACHE_LINE) {
        __builtin_prefetch(ahead + at, 0, INTO_L2);
        memcpy(target + at, source + at, CACHE_LINE);
    }
    memcpy(target + at, source + at, length - at);
}

#if defined(__x86_64__)
#include <immintrin.h>

/* A shorter piece is mostly partial cache lines, which non-temporal stores handle badly. */
enum { MIN_STREAMED = 4 * CACHE_LINE };

/* Defines a kernel that writes whole cache lines with non-temporal stores. A block is not read
 * again soon, so it need not be cached, and bypassing the cache saves reading each line first. */
#define STREAMING_KERNEL(name, instructions, Vector, load, store)                                  \
    __attribute__((target(instructions))) static void name(char *target, const char *source,       \
                                                           size_t length, const char *ahead) {     \
        if (length < MIN_STREAMED) {                                                               \
            copy_portable(target, source, length, ahead);                                          \
            return;                                                                                \
        }                                                                                          \
        size_t at = -(uintptr_t)target % CACHE_LINE;                                               \
        memcpy(target, source, at);                                                                \
        for (; at + CACHE_LINE <= length; at += CACHE_LINE) {                                      \
            __builtin_prefetch(ahead + at, 0, INTO_L2);                                            \
            for (size_t i = at; i < at + CACHE_LINE; i += sizeof(Vector))                          \
                store((Vector *)(target + i), load((const Vector *)(source + i)));                 \
        }                                                                                          \
        memcpy(target + at, source + at, length - at);                                             \
    }

STREAMING_KERNEL(copy_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512)
STREAMING_KERNEL(copy_avx2, "avx2", __m256i, _mm256_loadu_si256, _mm256_stream_si256)
STREAMING_KERNEL(copy_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128)
#endif

size_t find_kernels(Kernel kernels[MAX_KERNELS]) {
    size_t count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) kernels[count++] = (Kernel){"avx512", copy_avx512};
    if (__builtin_cpu_supports("avx2")) kernels[count++] = (Kernel){"avx2", copy_avx2};
    kernels[count++] = (Kernel){"sse2", copy_sse2};
#endif
    kernels[count++] = (Kernel){"portable", copy_portable};
    return count;
}

void start_prefetch(const char *source) {
    for (size_t at = 0; at < 4 * CACHE_LINE; at += CACHE_LINE)
        __builtin_prefetch(source + at, 0, INTO_L2);
}

void finish_stores(void) {
#if defined(__x86_64__)
    _mm_sfence();
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}
