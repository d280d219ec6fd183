// Allocations and copies. Device memory is address space only, so a large model needs no RAM.
#include <sys/mman.h>
#include <cstring>
#include <map>

#include "runtime.h"

constexpr double PAGEABLE_RATE = 10e9, PINNED_RATE = 50e9, LINK_RATE = 200e9;  // bytes a second

struct Block {
    size_t bytes;
    int device;  // -1 for pinned host memory
};
static auto &blocks() {
    static auto &all = *new std::map<const char *, Block>;
    return all;
}

static const Block *block_at(const void *pointer) {
    LOCKED;
    auto found = blocks().upper_bound(static_cast<const char *>(pointer));
    return found != blocks().begin() && (--found)->first + found->second.bytes > pointer ? &found->second : nullptr;
}

static cudaError_t allocate(void **pointer, size_t bytes, int device) {
    make_context(current_device);
    if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    LOCKED;
    if (device >= 0 && bytes_in_use(process().cards[device]) + RESERVED_BYTES + bytes > card_bytes())
        return fail(cudaErrorMemoryAllocation);
    *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    blocks()[static_cast<char *>(*pointer)] = {bytes, device};
    if (device >= 0) process().tenant[device]->bytes += bytes;
    return OK;
}

extern "C" {
cudaError_t cudaMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, current_device); }
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned) { return allocate(pointer, bytes, -1); }
cudaError_t cudaFreeHost(void *pointer) {
    LOCKED;
    auto found = blocks().find(static_cast<char *>(pointer));
    if (found == blocks().end() || process().forked) return OK;
    if (found->second.device >= 0) process().tenant[found->second.device]->bytes -= found->second.bytes;
    munmap(pointer, found->second.bytes + 1), blocks().erase(found);
    return OK;
}
cudaError_t cudaFree(void *pointer) {
    cudaDeviceSynchronize();
    return cudaFreeHost(pointer);
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    make_context(current_device);
    *total = card_bytes() - RESERVED_BYTES, *free = *total - bytes_in_use(process().cards[current_device]);
    return OK;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *a, const void *pointer) {
    const Block *block = block_at(pointer);
    *a = {}, a->type = !block              ? cudaMemoryTypeUnregistered
                       : block->device < 0 ? cudaMemoryTypeHost
                                           : cudaMemoryTypeDevice;
    a->device = block ? std::max(block->device, 0) : -2;
    return OK;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
    const Block *target = block_at(to), *source = block_at(from);
    bool to_device = target && target->device >= 0, from_device = source && source->device >= 0;
    bool pageable = !target || !source, small = bytes <= SMALL * MAX_CARDS;
    Stream *stream = stream_of(handle);
    if (pageable && (from_device || !small)) {  // staged by the host, while the queue stands empty
        wait_for([=] { return end_of(stream); });
        sleep_until(now() + 8 * US + bytes / PAGEABLE_RATE * SECOND);
    } else if (to_device && from_device) {
        run(stream, target->device == source->device ? KERNEL : COPY,
            2 * US + bytes / (target->device == source->device ? MEMORY_RATE / 2 : LINK_RATE) * SECOND);
    } else {
        run(stream, COPY, 2 * US + bytes / PINNED_RATE * SECOND);
    }
    std::string data(small ? bytes : 0, 0);
    if (!from_device) memcpy(data.data(), from, data.size());
    enqueue(stream, [=](Time start) mutable {
        if (!to_device) return recall(to, from, bytes), start;
        if (small && from_device) recall(data.data(), from, bytes);
        if (small) remember(to, data.data(), bytes);
        return start;
    });
    return OK;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, nullptr);
    return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy2DAsync(void *, size_t, const void *, size_t, size_t width, size_t height, cudaMemcpyKind,
                              cudaStream_t stream) {
    launch(stream, width * height / MEMORY_RATE);
    return OK;
}
cudaError_t cudaMemsetAsync(void *, int, size_t bytes, cudaStream_t stream) {
    launch(stream, bytes / MEMORY_RATE);
    return OK;
}
cudaError_t cudaMemset(void *pointer, int value, size_t bytes) {
    return cudaMemsetAsync(pointer, value, bytes, nullptr);
}
}
