// CUDA graphs. A graph is the total length of the kernels that were captured.
#include "runtime.h"

int capture_status(Stream *stream) { return stream->capture ? 1 + stream->capture->broken : 0; }

extern "C" {
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*(int *)mode, capture_mode);
    return OK;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    LOCKED;
    static unsigned long long captures;
    stream_of(stream)->capture.reset(new Capture{mode, ++captures});
    return OK;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
    LOCKED;
    auto capture = stream_of(handle)->capture;
    for (Stream *stream : process().streams)
        if (stream->capture == capture) stream->capture.reset();
    capture->id = 0, *graph = cudaGraph_t(new Time(capture->length));
    return capture->broken ? fail(cudaErrorStreamCaptureInvalidated) : OK;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    *(int *)status = capture_status(stream_of(stream));
    return OK;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *count) {
    Stream *stream = stream_of(handle);
    *(int *)status = capture_status(stream);
    if (stream->capture && id) *id = stream->capture->id;
    if (graph) *graph = cudaGraph_t(stream->capture.get());
    if (count) *count = 0;
    return OK;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
    *count = 1;
    return OK;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    *executable = cudaGraphExec_t(graph);
    return OK;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    run(stream_of(stream), KERNEL, *(Time *)graph);
    return OK;
}
}
