// Enough of libcudart, over the emulated driver, for a CUDA build of PyTorch to allocate, copy and use streams.
// It goes into LD_PRELOAD. PyTorch's own kernels cannot run, and `pytorch.py` plays the few that tests need.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

// cuda.h renames these to their latest versions, and the emulator exports the plain names.
#undef cuCtxPushCurrent
#undef cuCtxPopCurrent
#undef cuDeviceTotalMem
#undef cuMemAlloc
#undef cuMemFree
#undef cuMemcpyHtoDAsync
#undef cuMemcpyDtoHAsync
#undef cuMemcpyDtoDAsync

extern "C" {
int cuCtxPushCurrent(void*);
int cuCtxPopCurrent(void**);
int cuDeviceTotalMem(size_t*, int);
int cuMemAlloc(void**, size_t);
int cuMemFree(void*);
int cuMemcpyHtoDAsync(void*, const void*, size_t, cudaStream_t);
int cuMemcpyDtoHAsync(void*, const void*, size_t, cudaStream_t);
int cuMemcpyDtoDAsync(void*, const void*, size_t, cudaStream_t);
}

namespace {

// The statuses that occur have the same numbers in both interfaces.
template <class Function, class... Arguments> cudaError_t in_context(Function function, Arguments... arguments) {
  cuCtxPushCurrent(nullptr);
  int status = function(arguments...);
  cuCtxPopCurrent(nullptr);
  return cudaError_t(status);
}

}  // namespace

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }
cudaError_t cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "emulated");
  cuDeviceGetAttribute(&properties->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  cuDeviceGetAttribute(&properties->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  properties->warpSize = 32, properties->multiProcessorCount = 1;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaError_t(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

// Memory

cudaError_t cudaMalloc(void** address, size_t size) { return in_context(cuMemAlloc, address, size); }
cudaError_t cudaFree(void* address) { return address ? in_context(cuMemFree, address) : cudaSuccess; }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return *address = new char[size], cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void*) { return *found = {}, cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  cuDeviceTotalMem(total, 0);
  return *available = *total, cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  auto copy = kind == cudaMemcpyHostToDevice   ? cuMemcpyHtoDAsync
              : kind == cudaMemcpyDeviceToHost ? cuMemcpyDtoHAsync
                                               : cuMemcpyDtoDAsync;
  return in_context(copy, target, source, size, stream);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -1, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return in_context(cuStreamSynchronize, stream); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { return in_context(cuEventCreate, event, flags); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return in_context(cuEventRecord, event, stream); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t on, unsigned) { return cudaEventRecord(event, on); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return in_context(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return in_context(cuEventSynchronize, event); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return in_context(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return in_context(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
