// The virtual-memory API of the stand-in driver. This file is a part of driver.cpp.
//
// A physical allocation is a file in ALLOCATIONS, opened once and locked. Every handle, mapping and
// exported descriptor holds a duplicate of that descriptor. So the lock, which cuMemGetInfo looks
// for, lasts until the last of them is gone in every process, as NVIDIA documents for the memory.

namespace {

constexpr Size GRANULARITY = 2 << 20;

struct Physical { int file, gpu; Size size; CUmemAllocationProp properties; int handles, mappings; };

std::map<CUmemGenericAllocationHandle, Physical> physicals;
std::map<Size, Size> reservations;  // The size of each, by address.

CUmemGenericAllocationHandle add_physical(Physical physical) {
    static CUmemGenericAllocationHandle last;
    return physicals[++last] = physical, last;
}

bool is_live(CUmemGenericAllocationHandle handle) {
    return physicals.count(handle) && physicals[handle].handles;
}

void drop_if_unused(CUmemGenericAllocationHandle handle) {
    if (physicals[handle].handles || physicals[handle].mappings) return;
    close(physicals[handle].file);
    physicals.erase(handle);
}

bool is_a_gpu(const CUmemLocation &location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && (size_t)location.id < visible().size();
}

bool has_mappings(Size address, Size size) {
    const auto next = ranges.lower_bound(address);
    return find(address) || (next != ranges.end() && next->first < address + size);
}

// Returns the start of each mapping in a range, or nothing unless whole mappings fill the range.
std::vector<Size> whole_mappings(Size address, Size size) {
    std::vector<Size> starts;
    Size at = address;
    for (; at < address + size && ranges.count(at) && ranges[at].physical; at += ranges[at].size)
        starts.push_back(at);
    return at == address + size ? starts : std::vector<Size>{};
}

void *map_nothing(void *at, Size size) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    return mmap(at, size, PROT_NONE, flags, -1, 0);
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags) {
    REQUIRE(is_a_gpu(properties->location), INVALID_DEVICE);
    return *granularity = GRANULARITY, CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
    ENTER;
    REQUIRE(size && size % GRANULARITY == 0 && alignment <= GRANULARITY && !flags, INVALID_VALUE);
    char *padded = (char *)map_nothing(nullptr, size + GRANULARITY);
    REQUIRE(padded != MAP_FAILED, OUT_OF_MEMORY);
    const Size before = -(Size)padded % GRANULARITY;
    munmap(padded, before);
    munmap(padded + before + size, GRANULARITY - before);
    note("reserved", size);
    return reservations[*address = ((Size)padded + before) | ON_GPU] = size, CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER;
    REQUIRE(reservations.count(address) && reservations[address] == size, INVALID_VALUE);
    REQUIRE(!has_mappings(address, size), INVALID_VALUE);
    note("unreserved", size);
    return munmap(real(address), size), reservations.erase(address), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER;
    REQUIRE(size && size % GRANULARITY == 0 && !flags, INVALID_VALUE);
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    REQUIRE(is_a_gpu(properties->location), INVALID_DEVICE);
    REQUIRE(size <= GPU_BYTES, OUT_OF_MEMORY);
    const int gpu = visible()[properties->location.id];
    auto name = ALLOCATIONS "/" + std::to_string(size) + "-gpu" + std::to_string(gpu) + "-XXXXXX";
    const int file = mkostemp(name.data(), O_CLOEXEC);
    REQUIRE(file >= 0 && !flock(file, LOCK_SH) && !ftruncate(file, size), OUT_OF_MEMORY);
    REQUIRE(write(file, "not zero", 8) == 8, OUT_OF_MEMORY);  // New memory may hold anything.
    return *handle = add_physical({file, gpu, size, *properties, 1, 0}), CUDA_SUCCESS;
}
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER;
    auto *found = find((Size)address);
    REQUIRE(found && found->second.physical, INVALID_VALUE);
    return physicals[*handle = found->second.physical].handles++, CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    REQUIRE(is_live(handle), INVALID_VALUE);
    return physicals[handle].handles--, drop_if_unused(handle), CUDA_SUCCESS;
}
CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
    ENTER;
    REQUIRE(is_live(handle), INVALID_VALUE);
    return *properties = physicals[handle].properties, CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER;
    REQUIRE(is_live(handle) && !offset && !flags && address % GRANULARITY == 0, INVALID_VALUE);
    Physical &physical = physicals[handle];
    REQUIRE(size == physical.size && !has_mappings(address, size), INVALID_VALUE);
    auto reserved = reservations.upper_bound(address);
    REQUIRE(reserved != reservations.begin(), INVALID_VALUE);
    --reserved;
    REQUIRE(address + size <= reserved->first + reserved->second, INVALID_VALUE);
    const int rights = PROT_READ | PROT_WRITE;
    void *memory = mmap(real(address), size, rights, MAP_SHARED | MAP_FIXED, physical.file, 0);
    REQUIRE(memory != MAP_FAILED, OUT_OF_MEMORY);
    ranges[address] = {size, physical.gpu, -1, 0, false, -1, handle, CU_MEM_ACCESS_FLAGS_PROT_NONE};
    return physical.mappings++, CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    ENTER;
    const auto starts = whole_mappings(address, size);
    REQUIRE(!starts.empty() && count == 1, INVALID_VALUE);
    REQUIRE(is_a_gpu(access->location), INVALID_DEVICE);
    for (Size start : starts) {
        // These GPUs cannot reach each other's memory.
        REQUIRE(ranges[start].gpu == visible()[access->location.id], INVALID_DEVICE);
        ranges[start].access = access->flags;
    }
    return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER;
    hang_while("hang-close", held);
    const auto starts = whole_mappings(address, size);
    REQUIRE(!starts.empty(), INVALID_VALUE);
    map_nothing(real(address), size);
    for (Size start : starts) {
        const auto handle = ranges[start].physical;
        ranges.erase(start);
        physicals[handle].mappings--;
        drop_if_unused(handle);
    }
    return CUDA_SUCCESS;
}

// NVIDIA does not promise that the descriptor is closed on exec, so here it is not.
CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
    REQUIRE(is_live(handle) && !flags, INVALID_VALUE);
    REQUIRE(physicals[handle].properties.requestedHandleTypes & type, INVALID_VALUE);
    REQUIRE((*(int *)descriptor = dup(physicals[handle].file)) >= 0, OPERATING_SYSTEM);
    return CUDA_SUCCESS;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type) {
    ENTER;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
    std::error_code ignored;
    const auto link = "/proc/self/fd/" + std::to_string((Size)descriptor);
    const auto name = std::filesystem::read_symlink(link, ignored).filename();
    Physical physical = {.handles = 1};
    REQUIRE(sscanf(name.c_str(), "%llu-gpu%d-", &physical.size, &physical.gpu) == 2, INVALID_VALUE);
    REQUIRE(ordinal_of(physical.gpu) >= 0, NOT_SUPPORTED);
    physical.properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    physical.properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal_of(physical.gpu)};
    REQUIRE((physical.file = fcntl((Size)descriptor, F_DUPFD_CLOEXEC, 0)) >= 0, OPERATING_SYSTEM);
    return *handle = add_physical(physical), CUDA_SUCCESS;
}
