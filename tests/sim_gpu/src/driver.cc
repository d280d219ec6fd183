// The driver's calls, which PyTorch, Triton and gpuwatch make directly.
#include "runtime.h"

extern "C" {
int cuInit(unsigned) {
    int count;
    return cudaGetDeviceCount(&count);
}
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *handle, int device) {
    *handle = device;
    return 0;
}
int cuDeviceGetAttribute(int *value, int which, int) {
    *value = attribute(which);
    return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0, *active = process().has_context[device];
    return 0;
}
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) {
    make_context(device);
    *context = device + 1;
    return 0;
}
int cuCtxGetCurrent(intptr_t *context) {
    *context = process().has_context[current_device] ? current_device + 1 : 0;
    return 0;
}
int cuCtxSetCurrent(intptr_t context) {
    if (context) current_device = context - 1;
    return 0;
}
int cuCtxGetDevice(int *device) {
    *device = current_device;
    return 0;
}
int cuThreadExchangeStreamCaptureMode(int *mode) {
    std::swap(*mode, capture_mode);
    return 0;
}
int cuStreamIsCapturing(void *stream, int *status) {
    wait_for_driver_lock();
    *status = capture_status(stream_of(stream));
    return 0;
}
int cuStreamQuery(cudaStream_t stream) { return cudaStreamQuery(stream); }
int cuEventQuery(cudaEvent_t event) { return cudaEventQuery(event); }
int cuGetErrorString(int code, const char **text) {
    *text = "the simulated GPU does not support this";
    return 0;
}
int cuModuleLoadData(void **module) {
    *module = module;
    return 0;
}
int cuModuleLoad(void **module) {
    *module = module;
    return 0;
}
int cuModuleGetFunction(void **function) {
    *function = function;
    return 0;
}
int cuFuncGetAttribute(int *value, int which) {
    constexpr int MAX_THREADS = 0, REGISTERS = 4;
    *value = which == MAX_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return 0;
}
int cuPointerGetAttribute(void **value, int, void *pointer) {
    *value = pointer;
    return 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count) {
    *count = 4;
    return 0;
}
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned, void *stream) {
    return kernel(function, {gx, gy, gz}, {bx, by, bz}, stream);
}
struct DriverLaunch {
    unsigned gx, gy, gz, bx, by, bz, shared;
    void *stream;
};
int cuLaunchKernelEx(const DriverLaunch *c, void *function) {
    return kernel(function, {c->gx, c->gy, c->gz}, {c->bx, c->by, c->bz}, c->stream);
}
}
