// What the files of the CUDA runtime and the driver share.
#pragma once
#include <cuda_runtime_api.h>

#include "streams.h"

constexpr auto OK = cudaSuccess;

cudaError_t fail(cudaError_t);  // and remember it for cudaGetLastError
cudaError_t kernel(const void *function, dim3 grid, dim3 block, void *stream);
int attribute(int which);
int capture_status(Stream *);
