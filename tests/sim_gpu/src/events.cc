// The runtime's calls for streams and events.
#include "runtime.h"

extern "C" {
cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    make_context(current_device);
    *stream = cudaStream_t(new_stream(current_device));
    return OK;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) {
    *priority = 0;
    return OK;
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
    wait_for_driver_lock();
    Stream *stream = stream_of(handle);
    if (stream->capture) stream->capture->broken = true;
    if (stream->capture || breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    return end_of(stream) <= now() ? OK : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    if (cudaStreamQuery(handle) == cudaErrorStreamCaptureUnsupported) return cudaErrorStreamCaptureUnsupported;
    wait_for([stream = stream_of(handle)] { return end_of(stream); });
    return OK;
}
cudaError_t cudaDeviceSynchronize() {
    make_context(current_device);
    wait_for([] {
        Time end = 0;
        for (Stream *stream : process().streams)
            end = std::max(end, stream->device == current_device ? end_of(stream) : 0);
        return end;
    });
    return OK;
}
cudaError_t cudaEventCreate(cudaEvent_t *event) {
    make_context(current_device);
    *event = cudaEvent_t(new Event{std::make_shared<Time>(0)});
    return OK;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    LOCKED;
    delete (Event *)event;
    return OK;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
    Stream *stream = stream_of(on);
    LOCKED;
    auto time = std::make_shared<Time>(stream->capture ? 0 : NOT_YET);
    *(Event *)handle = {time, stream->capture};
    enqueue(stream, [=](Time start) { return *time = start; });
    return OK;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned) {
    Stream *stream = stream_of(on);
    LOCKED;
    Event &event = *(Event *)handle;
    if (event.capture && event.capture->id) stream->capture = event.capture;
    enqueue(stream, [time = event.time](Time start) { return std::max(start, *time); });
    return OK;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (breaks_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    LOCKED;
    return *((Event *)event)->time <= now() ? OK : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    wait_for([=] { return *((Event *)event)->time; });
    return OK;
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    if (cudaEventQuery(start) || cudaEventQuery(end)) return cudaErrorNotReady;
    *ms = double(*((Event *)end)->time - *((Event *)start)->time) / MS;
    return OK;
}
}
