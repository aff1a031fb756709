// A stand-in for libcuda.so.1, with two GPUs, that is stricter than the real one. GPU 1 also has two
// MIG devices, which a process sees if CUDA_VISIBLE_DEVICES names them.
//
// Nothing that is put on a stream happens until it is waited for. Every address is checked when it
// is queued and again when it is used, and host memory must be registered. No address of a GPU can
// be touched by the processor. The kernel is the product's own source, run a thread at a time.
//
// A file in the folder $CUDA_STAND_IN turns a fault on, and `calls` there lists what was queued.
#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
#define __device__ static
#define __global__
#include "copy_blocks.cu"

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define ENTER                                  \
    std::unique_lock<std::mutex> held(mutex);  \
    REQUIRE(!contexts.empty(), INVALID_CONTEXT); \
    REQUIRE(!poisoned, ILLEGAL_ADDRESS)

struct CUctx_st { int gpu; };
struct CUstream_st {
    int gpu;
    bool loads = false;
    size_t done = 0;
    std::deque<std::function<bool()>> queue;  // Each returns false for a bad address.
};
struct CUevent_st { CUstream stream; size_t end; };

namespace {

constexpr Size ON_GPU = 1ull << 62, MAPPED = 1ull << 61, GPU_BYTES = 8ull << 30;
constexpr int HOST = -1;
constexpr int READ = CU_MEM_ACCESS_FLAGS_PROT_READ, WRITE = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

struct Range {
    Size size;
    int gpu, file, opened;
    bool shareable;
    int claim = -1;
    CUmemGenericAllocationHandle physical = 0;  // Only a range from cuMemMap has one.
    int access = WRITE;
};
struct Handle { int pid, file, gpu; Size size; };

std::mutex mutex;
std::map<Size, Range> ranges;  // The key is the GPU's address.
std::map<ino_t, Size> imported;
bool poisoned;
CUctx_st primary[] = {{0}, {1}, {2}, {3}};  // The last two are the MIG devices.
thread_local std::vector<CUcontext> contexts;

char *real(Size address) { return (char *)(address & ~(ON_GPU | MAPPED)); }
int current() { return contexts.back()->gpu; }

std::vector<int> visible() {
    std::vector<int> gpus;
    const char *given = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream names(given ? given : "0,1");
    for (std::string name; std::getline(names, name, ',');) {
        if (name == "0" || name == "1") gpus.push_back(name[0] - '0');
        if (name.starts_with("MIG-f2") || name.starts_with("MIG-f3")) gpus.push_back(name[5] - '0');
    }
    return gpus;
}

int ordinal_of(int gpu) {
    const auto gpus = visible();
    const auto found = std::ranges::find(gpus, gpu);
    return found == gpus.end() ? -1 : found - gpus.begin();
}

int whole_gpu(CUdevice device) { return std::min(visible()[device], 1); }

CUresult write_uuid(CUuuid *uuid, int gpu) {
    return memset(uuid, 0xF0 + gpu, sizeof *uuid), uuid->bytes[3] = 0, CUDA_SUCCESS;
}
// These are cuDeviceGetUuid as it was before CUDA 11.4, and as it has been since.
CUresult uuid_v1(CUuuid *uuid, CUdevice device) { return write_uuid(uuid, whole_gpu(device)); }
CUresult uuid_v2(CUuuid *uuid, CUdevice device) { return write_uuid(uuid, visible()[device]); }

std::string path(const char *name) {
    const char *folder = getenv("CUDA_STAND_IN");
    return std::string(folder ? folder : "/nonexistent") + "/" + name;
}
bool fault(const char *name) { return access(path(name).c_str(), F_OK) == 0; }

void note(const char *what, Size count) {
    if (FILE *file = fopen(path("calls").c_str(), "a")) {
        fprintf(file, "%s %llu\n", what, count);
        fclose(file);
    }
}

void hang_while(const char *name, std::unique_lock<std::mutex> &held) {
    if (!fault(name)) return;
    note("hanging", 1);
    held.unlock();
    while (fault(name)) usleep(1000);
    held.lock();
}

std::pair<const Size, Range> *find(Size address) {
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return nullptr;
    auto &found = *--after;
    return address < found.first + found.second.size ? &found : nullptr;
}

Size as_mapped(Size address) { return address & ON_GPU ? address : address | MAPPED; }

// Only ranges from cuMemMap can be crossed in one access.
bool reachable(Size address, Size length, int gpu, int access = READ) {
    auto *found = find(address);
    if (!found) return false;
    const auto &[start, range] = *found;
    if ((range.gpu != HOST && range.gpu != gpu) || (range.access & access) != access) return false;
    const Size end = start + range.size;
    if (address + length <= end) return true;
    return range.physical && ranges.count(end) && ranges[end].physical &&
           reachable(end, address + length - end, gpu, access);
}

// As on a GPU, memory is in use until every process that maps it has closed it or died. Each of them
// holds a shared lock on a file that is named for the allocation. Small ones are not counted.
int claim(const Range &range) {
    struct stat memory;
    if (range.size < 2 << 20 || fstat(range.file, &memory)) return -1;
    const auto name = std::to_string(range.size) + "-" + std::to_string(memory.st_ino);
    const int file = open((ALLOCATIONS "/" + name).c_str(), O_CREAT | O_RDONLY | O_CLOEXEC, 0600);
    return flock(file, LOCK_SH), file;
}

CUresult map_file(CUdeviceptr *address, Range range) {
    void *memory = mmap(nullptr, range.size, PROT_READ | PROT_WRITE, MAP_SHARED, range.file, 0);
    REQUIRE(memory != MAP_FAILED, OUT_OF_MEMORY);
    range.claim = claim(range);
    ranges[*address = (Size)memory | ON_GPU] = range;
    return CUDA_SUCCESS;
}

CUresult allocate(CUdeviceptr *address, size_t size, bool shareable) {
    ENTER;
    REQUIRE(size <= GPU_BYTES, OUT_OF_MEMORY);
    const int file = memfd_create("gpu", MFD_CLOEXEC);
    REQUIRE(ftruncate(file, size) == 0, OUT_OF_MEMORY);
    return map_file(address, {size, current(), file, 0, shareable});
}

void unmap(Size address) {
    munmap(real(address), ranges[address].size);
    close(ranges[address].file);
    close(ranges[address].claim);
    ranges.erase(address);
}

CUresult queue_copy(Size target, Size source, size_t length, CUstream stream) {
    REQUIRE(stream && stream->gpu == current(), INVALID_HANDLE);
    auto valid = [=] {
        return reachable(as_mapped(target), length, stream->gpu, WRITE) &&
               reachable(as_mapped(source), length, stream->gpu);
    };
    REQUIRE(valid(), INVALID_VALUE);
    REQUIRE(stream->queue.empty() || !fault("fail-after-one"), OUT_OF_MEMORY);
    stream->loads |= !(source & ON_GPU);
    stream->queue.push_back([=] { return valid() && memcpy(real(target), real(source), length); });
    return CUDA_SUCCESS;
}

bool run_kernel(std::vector<Size> given, unsigned grid, unsigned threads, int gpu) {
    const Size piece_count = given[1], block_count = given[3];
    if (!reachable(given[0], piece_count * sizeof(Piece), gpu) ||
        !reachable(given[2], block_count * 2 * sizeof(unsigned), gpu))
        return false;
    std::vector<Piece> pieces((Piece *)real(given[0]), (Piece *)real(given[0]) + piece_count);
    const unsigned *ids = (unsigned *)real(given[2]);
    for (Piece &p : pieces) {
        for (Size i = 0; i < block_count; i++)
            if (!reachable(p.source + ids[2 * i] * p.source_stride, p.length, gpu) ||
                !reachable(p.target + ids[2 * i + 1] * p.target_stride, p.length, gpu, WRITE))
                return false;
        p.source = (Size)real(p.source), p.target = (Size)real(p.target);
    }
    gridDim.x = grid, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            copy_blocks(pieces.data(), piece_count, ids, block_count);
    return true;
}

CUresult run_until(CUstream stream, size_t end, std::unique_lock<std::mutex> &held) {
    if (stream->loads) hang_while("hang-loads", held);
    for (; stream->done < end && !poisoned; stream->done++, stream->queue.pop_front())
        poisoned = fault("poison") || !stream->queue.front()();
    return poisoned ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

// This has the signature of CUDA 12.8.
CUresult batch(CUdeviceptr *targets, CUdeviceptr *sources, size_t *lengths, size_t count,
               CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count,
               size_t *failed, CUstream stream) {
    ENTER;
    REQUIRE(count && attribute_count == 1 && firsts[0] == 0, INVALID_VALUE);
    REQUIRE(attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, INVALID_VALUE);
    note("batch", count);
    for (size_t i = 0; i < count; i++)
        if (CUresult error = queue_copy(targets[i], sources[i], lengths[i], stream))
            return *failed = i, error;
    return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return visible().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) {
    return *version = fault("old-driver") ? 12040 : CUDA_VERSION, CUDA_SUCCESS;
}
// NVRTC calls this for its cache.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGetCount(int *count) { return *count = visible().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE((size_t)ordinal < visible().size(), INVALID_DEVICE);
    return *device = ordinal, CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    return snprintf(name, length, "a stand-in"), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
        return *value = 1, CUDA_SUCCESS;
    const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, NOT_SUPPORTED);
    return *value = major ? 9 - whole_gpu(device) : 0, CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char *address, int length, CUdevice device) {
    return snprintf(address, length, "FFFF:FF:%02X.0", whole_gpu(device)), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return *context = &primary[visible()[device]], CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(!contexts.empty(), INVALID_CONTEXT);
    return *context = contexts.back(), contexts.pop_back(), CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() {  // An engine's calls queue nothing, so there is nothing to wait for.
    ENTER;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return allocate(address, size, true); }
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned) {
    return allocate(address, size, false);
}
CUresult cuMemFree(CUdeviceptr address) {
    ENTER;
    REQUIRE(ranges.count(address) && !ranges[address].opened, INVALID_VALUE);
    REQUIRE(!ranges[address].physical, INVALID_VALUE);
    return unmap(address), CUDA_SUCCESS;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) {
    ENTER;
    *free = *total = GPU_BYTES;
    for (auto &entry : std::filesystem::directory_iterator(ALLOCATIONS)) {
        const int file = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
        if (flock(file, LOCK_EX | LOCK_NB)) *free -= std::stoull(entry.path().filename());
        close(file);
    }
    return CUDA_SUCCESS;
}
CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    ENTER;
    auto *found = find(address);
    REQUIRE(found, NOT_FOUND);
    return *start = found->first, *size = found->second.size, CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    std::unique_lock<std::mutex> held(mutex);
    auto *found = find(address);
    REQUIRE(found, INVALID_VALUE);
    if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        return *(bool *)value = found->second.shareable, CUDA_SUCCESS;
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, NOT_SUPPORTED);
    return *(int *)value = ordinal_of(found->second.gpu), CUDA_SUCCESS;
}
CUresult cuMemHostRegister(void *memory, size_t size, unsigned flags) {
    ENTER;
    REQUIRE(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP), NOT_SUPPORTED);
    const Size start = (Size)memory | MAPPED;
    REQUIRE(!find(start) && !find(start + size - 1), HOST_MEMORY_ALREADY_REGISTERED);
    return ranges[start] = {size, HOST, -1, 0, false}, CUDA_SUCCESS;
}
CUresult cuMemHostUnregister(void *memory) {
    ENTER;
    REQUIRE(ranges.erase((Size)memory | MAPPED), HOST_MEMORY_NOT_REGISTERED);
    return CUDA_SUCCESS;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *memory, unsigned) {
    ENTER;
    REQUIRE(find(*address = (Size)memory | MAPPED), INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER;
    auto *found = find(address);
    REQUIRE(found && found->second.shareable && found->second.gpu == current(), INVALID_VALUE);
    memset(handle, 0, sizeof *handle);
    Handle *ours = (Handle *)handle;
    ours->pid = getpid(), ours->file = found->second.file;
    ours->gpu = current(), ours->size = found->second.size;
    return CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned) {
    ENTER;
    Handle theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    REQUIRE(theirs.pid != getpid() && theirs.gpu == current(), INVALID_CONTEXT);
    char name[64];
    snprintf(name, sizeof name, "/proc/%d/fd/%d", theirs.pid, theirs.file);
    struct stat file;
    REQUIRE(stat(name, &file) == 0, INVALID_HANDLE);
    if (imported.count(file.st_ino))
        return ranges[*address = imported[file.st_ino]].opened++, CUDA_SUCCESS;
    CUresult error = map_file(address, {theirs.size, theirs.gpu, open(name, O_RDWR), 1, false});
    if (!error) imported[file.st_ino] = *address;
    return error;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER;
    hang_while("hang-close", held);
    REQUIRE(ranges.count(address) && ranges[address].opened, INVALID_VALUE);
    if (--ranges[address].opened) return CUDA_SUCCESS;
    std::erase_if(imported, [=](auto &entry) { return entry.second == address; });
    return unmap(address), CUDA_SUCCESS;
}

// These three are for engines, and take any memory of the host.
CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t length) {
    ENTER;
    REQUIRE(reachable(target, length, current(), WRITE), INVALID_VALUE);
    // Punching a hole zeroes whole pages without writing them to the allocation's file.
    if (value || length % getpagesize() || madvise(real(target), length, MADV_REMOVE))
        memset(real(target), value, length);
    return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t length) {
    ENTER;
    REQUIRE(reachable(target, length, current(), WRITE), INVALID_VALUE);
    return memcpy(real(target), source, length), CUDA_SUCCESS;
}
CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t length) {
    ENTER;
    REQUIRE(reachable(source, length, current()), INVALID_VALUE);
    return memcpy(target, real(source), length), CUDA_SUCCESS;
}
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t length, CUstream stream) {
    ENTER;
    note("copy", length);
    return queue_copy(target, source, length, stream);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER;
    REQUIRE(memcmp(image, "\177ELF", 4) == 0, INVALID_IMAGE);
    return *module = (CUmodule)contexts.back(), CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    REQUIRE(strcmp(name, "copy_blocks") == 0, NOT_FOUND);
    return *function = (CUfunction)module, CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void **arguments, void **) {
    ENTER;
    REQUIRE(function == (CUfunction)contexts.back() && stream->gpu == current(), INVALID_HANDLE);
    std::vector<Size> given;
    for (int i = 0; i < 4; i++) given.push_back(*(Size *)arguments[i]);
    note("kernel", given[1] * given[3]);
    stream->queue.push_back([=] { return run_kernel(given, grid, threads, stream->gpu); });
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    ENTER;
    return *stream = new CUstream_st, (*stream)->gpu = current(), CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
    ENTER;
    return stream ? run_until(stream, stream->done + stream->queue.size(), held) : CUDA_SUCCESS;
}
CUresult cuEventCreate(CUevent *event, unsigned) {
    ENTER;
    return *event = new CUevent_st{}, CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    return *event = {stream, stream->done + stream->queue.size()}, CUDA_SUCCESS;
}
CUresult cuEventSynchronize(CUevent event) {
    ENTER;
    return event->stream ? run_until(event->stream, event->end, held) : CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

#include "driver_virtual_memory.h"

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
#define NAMED(function) {#function, (void *)function}
    static const std::map<std::string, void *> functions = {
        NAMED(cuInit), NAMED(cuDriverGetVersion), NAMED(cuGetProcAddress),
        NAMED(cuDeviceGetCount), NAMED(cuDeviceGet), NAMED(cuDeviceGetName),
        NAMED(cuDeviceGetPCIBusId),
        NAMED(cuDeviceGetAttribute), NAMED(cuDevicePrimaryCtxRetain),
        NAMED(cuCtxPushCurrent), NAMED(cuCtxPopCurrent), NAMED(cuMemAlloc),
        NAMED(cuMemAllocManaged), NAMED(cuMemFree), NAMED(cuMemGetAddressRange),
        NAMED(cuPointerGetAttribute), NAMED(cuMemHostRegister), NAMED(cuMemHostUnregister),
        NAMED(cuMemHostGetDevicePointer), NAMED(cuIpcGetMemHandle), NAMED(cuIpcOpenMemHandle),
        NAMED(cuIpcCloseMemHandle), NAMED(cuMemcpyHtoD), NAMED(cuMemcpyDtoH),
        NAMED(cuMemcpyAsync), NAMED(cuModuleLoadData), NAMED(cuModuleGetFunction),
        NAMED(cuLaunchKernel), NAMED(cuStreamCreate), NAMED(cuStreamSynchronize),
        NAMED(cuEventCreate), NAMED(cuEventRecord), NAMED(cuEventSynchronize),
        NAMED(cuEventDestroy), NAMED(cuMemGetInfo), NAMED(cuMemsetD8), NAMED(cuCtxSynchronize),
        NAMED(cuMemGetAllocationGranularity), NAMED(cuMemAddressReserve), NAMED(cuMemAddressFree),
        NAMED(cuMemCreate), NAMED(cuMemRetainAllocationHandle), NAMED(cuMemRelease),
        NAMED(cuMemGetAllocationPropertiesFromHandle), NAMED(cuMemMap), NAMED(cuMemSetAccess),
        NAMED(cuMemUnmap), NAMED(cuMemExportToShareableHandle),
        NAMED(cuMemImportFromShareableHandle),
    };
    *function = functions.count(name) ? functions.at(name) : nullptr;
    if (!strcmp(name, "cuDeviceGetUuid")) *function = (void *)(version < 11040 ? uuid_v1 : uuid_v2);
    if (!strcmp(name, "cuMemcpyBatchAsync") && version >= 12080 && version < 13000)
        *function = fault("old-driver") ? nullptr : (void *)batch;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
