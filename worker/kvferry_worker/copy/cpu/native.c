/* Copies a range of bytes from one list of blocks to another, with the GIL released.
 *
 * A block consists of one piece for each segment of its region's layout. Two cursors walk the
 * source's and the target's pieces, and a kernel from kernels.c copies each stretch that is
 * contiguous on both sides. _native.pyi describes the functions that Python sees.
 *
 * Every bound is checked here again, so no argument can make a copy leave the buffers. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels.h"

static const char REGION[] = "kvferry.region";
static Kernel kernels[MAX_KERNELS];
static size_t kernel_count;

/* One segment of a layout. Block i's piece of it is `length` bytes at `first + i * stride`. */
typedef struct {
    char *first;
    size_t stride, length;
    size_t position; /* The segment's offset within a block. */
} Segment;

/* Buffers and their layout. A region keeps its buffers from being freed. */
typedef struct {
    Py_buffer *buffers;
    size_t buffer_count;
    Segment *segments;
    size_t segment_count;
    size_t blocks, block_bytes;
    bool readonly;
} Region;

/* A position in the bytes of a list of blocks. */
typedef struct {
    const Region *region;
    const char *id; /* Points to the current block's id in the list, and may be unaligned. */
    size_t segment;
    char *at;
    size_t left; /* The bytes that remain in the current piece. */
} Cursor;

/* Raises ValueError, and returns false. */
static bool value_error(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

/* Regions */

static void free_region(PyObject *capsule) {
    Region *region = PyCapsule_GetPointer(capsule, REGION);
    for (size_t i = 0; i < region->buffer_count; i++) PyBuffer_Release(&region->buffers[i]);
    PyMem_Free(region->buffers);
    PyMem_Free(region->segments);
    PyMem_Free(region);
}

/* Appends the segment in `row`, after checking that the last block's piece fits its buffer. */
static bool add_segment(Region *region, const char *row) {
    struct {
        uint64_t buffer, offset, stride, length;
    } given;
    memcpy(&given, row, sizeof given);
    if (given.buffer >= region->buffer_count || given.length == 0)
        return value_error("a segment is empty or in no buffer");
    const Py_buffer *buffer = &region->buffers[given.buffer];
    size_t end, position = region->block_bytes;
    if (__builtin_mul_overflow(region->blocks - 1, given.stride, &end) ||
        __builtin_add_overflow(end, given.offset, &end) ||
        __builtin_add_overflow(end, given.length, &end) || end > (size_t)buffer->len ||
        __builtin_add_overflow(position, given.length, &region->block_bytes))
        return value_error("a segment reaches outside its buffer");
    region->readonly |= buffer->readonly;
    region->segments[region->segment_count++] =
        (Segment){(char *)buffer->buf + given.offset, given.stride, given.length, position};
    return true;
}

static bool fill_region(Region *region, PyObject *buffers, const char *rows, size_t rows_bytes) {
    const size_t row_bytes = 4 * sizeof(uint64_t), buffer_count = PyTuple_Size(buffers);
    if (rows_bytes == 0 || rows_bytes % row_bytes)
        return value_error("segments come in rows of four");
    region->buffers = PyMem_Calloc(buffer_count, sizeof(Py_buffer));
    region->segments = PyMem_Calloc(rows_bytes / row_bytes, sizeof(Segment));
    if (!region->buffers || !region->segments) return PyErr_NoMemory();
    for (size_t i = 0; i < buffer_count; i++, region->buffer_count++)
        if (PyObject_GetBuffer(PyTuple_GetItem(buffers, i), &region->buffers[i], PyBUF_SIMPLE) < 0)
            return false;
    for (size_t at = 0; at < rows_bytes; at += row_bytes)
        if (!add_segment(region, rows + at)) return false;
    return true;
}

static PyObject *make_region(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *buffers;
    const char *rows;
    Py_ssize_t rows_bytes, blocks;
    if (!PyArg_ParseTuple(arguments, "O!y#n", &PyTuple_Type, &buffers, &rows, &rows_bytes, &blocks))
        return NULL;
    if (blocks < 1) return PyErr_Format(PyExc_ValueError, "a region needs a block");
    Region *region = PyMem_Calloc(1, sizeof(Region));
    if (!region) return PyErr_NoMemory();
    region->blocks = blocks;
    PyObject *capsule = PyCapsule_New(region, REGION, free_region);
    if (!capsule)
        PyMem_Free(region);
    else if (!fill_region(region, buffers, rows, rows_bytes))
        Py_CLEAR(capsule);
    return capsule;
}

/* Cursors */

static inline size_t read_id(const char *id) {
    uint32_t value;
    memcpy(&value, id, sizeof value);
    return value;
}

static inline void enter_piece(Cursor *cursor, size_t skip) {
    const Segment *segment = &cursor->region->segments[cursor->segment];
    cursor->at = segment->first + read_id(cursor->id) * segment->stride + skip;
    cursor->left = segment->length - skip;
}

/* Moves forward by at most the rest of the piece. The new position must be inside the list. */
static inline void advance(Cursor *cursor, size_t length) {
    cursor->at += length;
    if ((cursor->left -= length) > 0) return;
    if (++cursor->segment == cursor->region->segment_count) {
        cursor->segment = 0;
        cursor->id += sizeof(uint32_t);
    }
    enter_piece(cursor, 0);
}

/* Returns the index of the segment that contains this offset within a block. */
static size_t find_segment(const Region *region, size_t position) {
    size_t low = 0, high = region->segment_count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        if (region->segments[middle].position <= position)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Places a cursor at byte `start`, after checking that `length` valid bytes follow. */
static bool open_cursor(Cursor *cursor, PyObject *capsule, const Py_buffer *ids, Py_ssize_t start,
                        Py_ssize_t length) {
    const Region *region = PyCapsule_GetPointer(capsule, REGION);
    if (!region) return false;
    if (start < 0 || length < 1) return value_error("the range is negative or empty");
    const size_t first = start / region->block_bytes, position = start % region->block_bytes;
    const size_t last = ((size_t)start + length - 1) / region->block_bytes;
    if (last >= ids->len / sizeof(uint32_t))
        return value_error("the range runs past the last block");
    const char *list = ids->buf;
    for (size_t i = first; i <= last; i++)
        if (read_id(list + i * sizeof(uint32_t)) >= region->blocks)
            return value_error("an id lies outside the region");
    *cursor = (Cursor){.region = region,
                       .id = list + first * sizeof(uint32_t),
                       .segment = find_segment(region, position)};
    enter_piece(cursor, position - region->segments[cursor->segment].position);
    return true;
}

/* Copying */

enum { PAGE = 4096 };

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

/* Moves forward by any distance, across pieces. */
static inline void skip(Cursor *cursor, size_t length) {
    for (size_t step; length > 0; length -= step)
        advance(cursor, step = min_size(length, cursor->left));
}

/* Copies `length` bytes, piece by piece. The CPU's prefetcher cannot predict where the next piece
 * lies, and stops at the end of a page. So the kernel prefetches at `ahead`, one page in front of
 * the copy, and `far_ahead` starts the CPU's prefetcher on the page after that.
 *
 * If the target's pieces are smaller than a page, each one misses the TLB too. `far_target` then
 * touches them early, so that those misses overlap. */
static void copy_pieces(CopyPiece *copy_piece, Cursor source, Cursor target, size_t length) {
    Cursor ahead = source, far_ahead = source, far_target = target;
    const bool small_targets = target.region->block_bytes < PAGE * target.region->segment_count;
    if (length > PAGE) skip(&ahead, PAGE);
    if (length > 2 * PAGE) skip(&far_ahead, 2 * PAGE);
    if (length > 2 * PAGE && small_targets) skip(&far_target, 2 * PAGE);
    while (length > 0) {
        if (length <= PAGE) ahead = source;
        const size_t room = min_size(min_size(source.left, target.left), ahead.left);
        const size_t piece = min_size(room, min_size(length, PAGE));
        start_prefetch(far_ahead.at);
        copy_piece(target.at, source.at, piece, ahead.at);
        if ((length -= piece) > 2 * PAGE) skip(&far_ahead, piece);
        if (length > 2 * PAGE && small_targets) {
            skip(&far_target, piece);
            __builtin_prefetch(far_target.at, 0, INTO_L2);
        }
        if (length > PAGE) advance(&ahead, piece);
        if (length > 0) {
            advance(&source, piece);
            advance(&target, piece);
        }
    }
    finish_stores();
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source_region, *target_region;
    Py_buffer source_ids, target_ids;
    Py_ssize_t kernel, source_start, target_start, length;
    if (!PyArg_ParseTuple(arguments, "nOy*nOy*nn", &kernel, &source_region, &source_ids,
                          &source_start, &target_region, &target_ids, &target_start, &length))
        return NULL;
    Cursor source, target;
    const bool valid = ((size_t)kernel < kernel_count || value_error("no such kernel")) &&
                       open_cursor(&source, source_region, &source_ids, source_start, length) &&
                       open_cursor(&target, target_region, &target_ids, target_start, length) &&
                       (!target.region->readonly || value_error("the target is read-only"));
    if (valid) {
        PyThreadState *state = PyEval_SaveThread();
        copy_pieces(kernels[kernel].copy, source, target, length);
        PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&source_ids);
    PyBuffer_Release(&target_ids);
    return valid ? Py_NewRef(Py_None) : NULL;
}

static PyObject *list_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *names = PyTuple_New(kernel_count);
    for (size_t i = 0; names && i < kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(kernels[i].name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"region", make_region, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"kernels", list_kernels, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    kernel_count = find_kernels(kernels);
    return PyModule_Create(&definition);
}
