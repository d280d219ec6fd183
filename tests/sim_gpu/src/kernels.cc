// Kernel launches. A kernel takes time and computes nothing.
#include <cstring>
#include <unordered_map>

#include "runtime.h"

static auto &kernel_names() {
    static auto &all = *new std::unordered_map<const void *, const char *>;
    return all;
}

// A kernel's length is guessed from its threads and from how much memory a thread of its kind moves.
cudaError_t kernel(const void *function, dim3 grid, dim3 block, void *stream) {
    auto found = kernel_names().find(function);
    const char *name = found == kernel_names().end() ? "" : found->second;
    double bytes = strstr(name, "multi_tensor")                    ? 1536
                   : strstr(name, "flash") || strstr(name, "fmha") ? 2048
                   : strstr(name, "reduce")                        ? 512
                                                                   : 80;
    launch(stream, double(grid.x) * grid.y * grid.z * block.x * block.y * block.z * bytes / MEMORY_RATE);
    return OK;
}

struct Configuration {
    dim3 grid, block;
    size_t shared;
    void *stream;
};
static thread_local Configuration configuration;

extern "C" {
void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}
void __cudaRegisterFunction(void **, const char *function, char *name) { kernel_names()[function] = name; }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    configuration = {grid, block, shared, stream};
    return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared,
    *stream = configuration.stream;
    return 0;
}
int __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return 0;
}
int __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t, void *stream) {
    return kernel(function, grid, block, stream);
}
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t, cudaStream_t stream) {
    return kernel(function, grid, block, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *function, void **) {
    return kernel(function, c->gridDim, c->blockDim, c->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *a, const void *) {
    *a = {}, a->maxThreadsPerBlock = 1024, a->numRegs = 32, a->ptxVersion = a->binaryVersion = 80,
    a->maxDynamicSharedSizeBytes = 49152;
    return OK;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *, int, size_t, unsigned) {
    *count = 4;
    return OK;
}

// For the tests: a kernel of a known length.
void simLaunchKernel(void *stream, double seconds) { launch(stream, seconds); }
}
