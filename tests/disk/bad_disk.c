/* Preloaded into a worker, this gives its disk pool the faults that are named by files in the
 * folder $BAD_DISK. Each lasts as long as its file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static bool is_named(int descriptor, const char *ending) {
    char link[64], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    const char *dot = readlink(link, path, sizeof path - 1) > 0 ? strrchr(path, '.') : NULL;
    return dot && strcmp(dot, ending) == 0;
}

static bool is_ours(int descriptor) {
    return is_named(descriptor, ".data") || is_named(descriptor, ".index");
}

static FILE *open_fault(const char *name, const char *mode) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("BAD_DISK"), name);
    return fopen(path, mode);
}

/* The number in the fault's file, or 0 if the fault is off. */
static int fault(const char *name) {
    int number = 0;
    FILE *file = open_fault(name, "r");
    if (file && fscanf(file, "%d", &number) != 1) number = 0;
    if (file) fclose(file);
    return number;
}

static int fail(int number) {
    errno = number;
    return -1;
}

/* Whether a call on the index file touches the page whose number, from 1, is in "bad-page". */
static bool hits_bad_page(int descriptor, off64_t offset, size_t length) {
    const off64_t start = (fault("bad-page") - 1) * (off64_t)4096;
    return is_named(descriptor, ".index") && offset < start + 4096 && start < offset + (off64_t)length;
}

static void hang_while_stuck(void) {
    if (fault("stuck")) fclose(open_fault("hanging", "w"));
    while (fault("stuck")) usleep(2000);
}

ssize_t pwrite64(int descriptor, const void *data, size_t length, off64_t offset) {
    static atomic_int writes;
    if (is_ours(descriptor)) {
        hang_while_stuck();
        if (hits_bad_page(descriptor, offset, length)) return fail(EIO);
        if (fault("full") && is_named(descriptor, ".data")) return fail(ENOSPC);
        if (fault("die-in-write") && ++writes == fault("die-in-write")) {
            REAL(pwrite64)(descriptor, data, length / 2 / 4096 * 4096, offset);
            raise(SIGKILL);
        }
    }
    return REAL(pwrite64)(descriptor, data, length, offset);
}

/* What a Python that was built for an older C library calls. */
ssize_t preadv64(int descriptor, const struct iovec *parts, int count, off64_t offset) {
    return preadv64v2(descriptor, parts, count, offset, 0);
}

ssize_t preadv64v2(int descriptor, const struct iovec *parts, int count, off64_t offset, int flags) {
    if (is_ours(descriptor)) {
        hang_while_stuck();
        if (fault("unreadable") || hits_bad_page(descriptor, offset, parts->iov_len))
            return fail(EIO);
    }
    return REAL(preadv64v2)(descriptor, parts, count, offset, flags);
}

int fcntl64(int descriptor, int command, ...) {
    va_list rest;
    va_start(rest, command);
    const long argument = va_arg(rest, long);
    va_end(rest);
    if (command == F_SETFL && argument & O_DIRECT && fault("no-direct")) return fail(EINVAL);
    return REAL(fcntl64)(descriptor, command, argument);
}

int fallocate(int descriptor, int mode, off_t offset, off_t length) {
    if (fault("no-fallocate")) return fail(EOPNOTSUPP);
    return REAL(fallocate)(descriptor, mode, offset, length);
}

int fcntl(int descriptor, int command, ...) __attribute__((alias("fcntl64")));
