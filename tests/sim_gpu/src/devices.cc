// The devices, their properties and the runtime's errors. Each device describes itself as an A100 does.
#include <dlfcn.h>
#include <cstdio>
#include <cstring>

#include "runtime.h"

static thread_local cudaError_t last_error;
cudaError_t fail(cudaError_t error) { return last_error = error; }
static int unsupported() { return cudaErrorNotSupported; }

int attribute(int which) {
    switch (which) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY:
            return 1024;
        case cudaDevAttrMaxGridDimX:
            return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ:
            return 65535;
        case cudaDevAttrMaxSharedMemoryPerBlock:
            return 49152;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
            return 166912;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor:
            return 65536;
        case cudaDevAttrMaxThreadsPerMultiProcessor:
            return 2048;
        case cudaDevAttrWarpSize:
        case cudaDevAttrMaxBlocksPerMultiprocessor:
            return 32;
        case cudaDevAttrMultiProcessorCount:
            return 108;
        case cudaDevAttrComputeCapabilityMajor:
            return 8;  // so that PyTorch keeps away from cuDNN's attention
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate:
            return 1410000;
        case cudaDevAttrGlobalMemoryBusWidth:
            return 5120;
        default:
            return 0;
    }
}

extern "C" {
cudaError_t cudaGetDeviceCount(int *count) {
    *count = process().cards.size();
    return process().forked ? fail(cudaErrorInitializationError) : *count ? OK : fail(cudaErrorNoDevice);
}
cudaError_t cudaGetDevice(int *device) {
    int count;
    *device = current_device;
    return cudaGetDeviceCount(&count);
}
cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= int(process().cards.size())) return fail(cudaErrorInvalidDevice);
    make_context(current_device = device);
    return OK;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int device) {
    *p = {};
    strcpy(p->name, "Simulated GPU");
    memcpy(p->uuid.bytes, "\x51\x17\xed", 3), p->uuid.bytes[15] = p->pciBusID = process().cards.at(device);
    p->totalGlobalMem = card_bytes() - RESERVED_BYTES, p->major = 8, p->multiProcessorCount = 108, p->warpSize = 32;
    p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
    p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535, p->maxThreadsPerMultiProcessor = 2048;
    p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 166912;
    p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->l2CacheSize = 40 * MIB, p->maxBlocksPerMultiProcessor = 32;
    p->unifiedAddressing = 1, p->memoryBusWidth = 5120;
    return OK;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
    *value = attribute(which);
    return OK;
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
    *can = 0;
    return OK;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    make_context(current_device);
    *least = 0, *greatest = -5;
    return OK;
}
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
    snprintf(id, size, "0000:%02x:00.0", process().cards.at(device));
    return OK;
}
cudaError_t cudaDriverGetVersion(int *version) {
    *version = 13000;
    return OK;
}
cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = 13000;
    return OK;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
    auto error = last_error;
    last_error = OK;
    return error;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void *>(unsupported);
    if (result) *result = cudaDriverEntryPointSuccess;
    return OK;
}
}
