// cuBLAS and cuDNN's convolutions and batch norm, as lengths of time. The rates are near an H100's.
#include <cstring>

#include "streams.h"

constexpr double FP32_RATE = 50e12, TF32_RATE = 350e12, HALF_RATE = 650e12, CONVOLUTION_RATE = 120e12;
constexpr int CUDA_R_32F = 0, COMPUTE_TF32 = 77, TF32_MATH = 3, BATCH_COUNT = 5;

struct Handle {
    void *stream;
    int math;
};
struct Layout {
    int type;
    double rows, columns, batch = 1;
};
struct Shape {
    double size = 1, channels = 1, first = 1;
};
struct Choice {
    int algorithm, status;
    float time;
    size_t memory;
    int determinism, math, reserved[3];
};
using P = void *;

static double rate(int type, bool tf32) { return type != CUDA_R_32F ? HALF_RATE : tf32 ? TF32_RATE : FP32_RATE; }
static int multiply(Handle *h, double m, double n, double k, int type = CUDA_R_32F) {
    return launch(h->stream, 2 * m * n * k / rate(type, h->math & 3)), 0;
}
static int convolve(Handle *h, Shape *output, Shape *filter) {
    return launch(h->stream, 2 * output->size * filter->size / filter->first / CONVOLUTION_RATE), 0;
}
static int sweep(Handle *h, Shape *tensor, int passes) {
    return launch(h->stream, 4 * passes * tensor->size / MEMORY_RATE), 0;
}
static int choose(int *count, Choice *choice) { return *count = 1, *choice = {1, 0, 1, 0, 1}, 0; }
static int describe(Shape *shape, int rank, const int *sizes) {
    *shape = {1, double(sizes[1]), double(sizes[0])};
    for (int axis = 0; axis < rank; axis++) shape->size *= sizes[axis];
    return 0;
}

extern "C" {
int cublasCreate_v2(Handle **h) { return make_context(current_device), *h = new Handle{}, 0; }
int cublasSetStream_v2(Handle *h, P stream) { return h->stream = stream, 0; }
int cublasSetMathMode(Handle *h, int math) { return h->math = math, 0; }
int cublasGetMathMode(Handle *h, int *math) { return *math = h->math, 0; }
int cublasGetPointerMode_v2(Handle *, int *mode) { return *mode = 0; }
int cublasSgemm_v2(Handle *h, int, int, int m, int n, int k) { return multiply(h, m, n, k); }
int cublasDgemm_v2(Handle *h, int, int, int m, int n, int k) { return multiply(h, m, n, k); }
int cublasSgemv_v2(Handle *h, int, int m, int n) { return multiply(h, m, n, 40); }
int cublasSdot_v2(Handle *h, int n) { return multiply(h, n, 1, 40); }
int cublasGemmEx(Handle *h, int, int, int m, int n, int k, P, P, int type) { return multiply(h, m, n, k, type); }
int cublasSgemmStridedBatched(Handle *h, int, int, int m, int n, int k, P, P, int, long, P, int, long, P, P, int, long,
                              int batch) {
    return multiply(h, m, n, double(k) * batch);
}
int cublasGemmStridedBatchedEx(Handle *h, int, int, int m, int n, int k, P, P, int type, int, long, P, int, int, long,
                               P, P, int, int, long, int batch) {
    return multiply(h, m, n, double(k) * batch, type);
}
int cublasLtMatmulDescCreate(int **d, int compute) { return *d = new int(compute), 0; }
int cublasLtMatmulDescDestroy(int *d) { return delete d, 0; }
int cublasLtMatmulPreferenceCreate(P *preference) { return *preference = preference, 0; }
int cublasLtMatrixLayoutCreate(Layout **l, int type, uint64_t rows, uint64_t columns) {
    return *l = new Layout{type, double(rows), double(columns)}, 0;
}
int cublasLtMatrixLayoutDestroy(Layout *l) { return delete l, 0; }
int cublasLtMatrixLayoutSetAttribute(Layout *l, int which, const int *value) {
    if (which == BATCH_COUNT) l->batch = *value;
    return 0;
}
int cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, P result, int *count) {
    return memset(result, 0, 96), *count = 1, 0;
}
int cublasLtMatmul(P, int *compute, P, P, Layout *a, P, P, P, P, P, P, Layout *d, P, P, size_t, P stream) {
    return launch(stream, 2 * a->rows * a->columns * d->columns * d->batch / rate(a->type, *compute == COMPUTE_TF32)),
           0;
}

int cudnnCreate(Handle **h) { return cublasCreate_v2(h); }
int cudnnSetStream(Handle *h, P stream) { return h->stream = stream, 0; }
int cudnnCreateTensorDescriptor(Shape **s) { return *s = new Shape, 0; }
int cudnnCreateFilterDescriptor(Shape **s) { return *s = new Shape, 0; }
int cudnnDestroyTensorDescriptor(Shape *s) { return delete s, 0; }
int cudnnDestroyFilterDescriptor(Shape *s) { return delete s, 0; }
int cudnnCreateConvolutionDescriptor(P *d) { return *d = d, 0; }
int cudnnSetTensorNdDescriptor(Shape *s, int, int rank, const int *sizes) { return describe(s, rank, sizes); }
int cudnnSetFilterNdDescriptor(Shape *s, int, int, int rank, const int *sizes) { return describe(s, rank, sizes); }
int cudnnConvolutionForward(Handle *h, P, P, P, Shape *w, P, P, int, P, size_t, P, Shape *y) {
    return convolve(h, y, w);
}
int cudnnConvolutionBackwardData(Handle *h, P, Shape *w, P, Shape *y) { return convolve(h, y, w); }
int cudnnConvolutionBackwardFilter(Handle *h, P, P, P, Shape *y, P, P, int, P, size_t, P, Shape *w) {
    return convolve(h, y, w);
}
int cudnnBatchNormalizationForwardInference(Handle *h, int, P, P, Shape *x) { return sweep(h, x, 2); }
int cudnnBatchNormalizationForwardTrainingEx(Handle *h, int, int, P, P, Shape *x) { return sweep(h, x, 3); }
int cudnnBatchNormalizationBackwardEx(Handle *h, int, int, P, P, P, P, Shape *x) { return sweep(h, x, 5); }
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, int, int, P, P, P, P, P, size_t *bytes) {
    return *bytes = 0;
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, int, int, P, P, P, P, P, P, P, size_t *bytes) {
    return *bytes = 0;
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, int, int, P, P, size_t *bytes) { return *bytes = 0; }
#define CONVOLUTION(pass)                                                                             \
    int cudnnGetConvolution##pass##Algorithm_v7(P, P, P, P, P, int, int *count, Choice *c) {          \
        return choose(count, c);                                                                      \
    }                                                                                                 \
    int cudnnFindConvolution##pass##AlgorithmEx(P, P, P, P, P, P, P, P, int, int *count, Choice *c) { \
        return choose(count, c);                                                                      \
    }                                                                                                 \
    int cudnnGetConvolution##pass##WorkspaceSize(P, P, P, P, P, int, size_t *bytes) { return *bytes = 0; }
CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)
}
