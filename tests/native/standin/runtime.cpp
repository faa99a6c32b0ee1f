// The functions of the CUDA runtime and of cuBLAS that PyTorch and our CUDA module call.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <unordered_map>

#include "machine.h"

using namespace standin;

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

struct CUevent_st {
  double time = 0;
  CUgraph_st* capture = nullptr;
};

namespace {

constexpr size_t kMemoryBytes = size_t(80) << 30;

std::atomic<int> open_captures;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;

// Libraries register their kernels as they load, which may be before this file's variables are made.
auto& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t checked_allocate(void** pointer, size_t size, int device) {
  if (open_captures && capture_mode != cudaStreamCaptureModeRelaxed) return fail(cudaErrorStreamCaptureUnsupported);
  return allocate(pointer, size, device);
}

cudaStreamCaptureStatus capture_status(void* stream) {
  return stream_of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// Defines a function that succeeds unless its body returns.
#define RT(name, parameters, ...) \
  extern "C" cudaError_t name parameters { __VA_ARGS__; return cudaSuccess; }

// ---- Devices and errors

RT(cudaGetDeviceCount, (int* count), *count = device_count())
RT(cudaGetDevice, (int* device), *device = current_device)
RT(cudaSetDevice, (int device),
   if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
   current_device = device)
RT(cudaDriverGetVersion, (int* version), *version = kVersion)
RT(cudaRuntimeGetVersion, (int* version), *version = kVersion)
RT(cudaDeviceGetAttribute, (int* value, cudaDeviceAttr which, int), *value = attribute(which))
RT(cudaDeviceCanAccessPeer, (int* can, int, int), *can = 0)
RT(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0, *greatest = -5)
RT(cudaGetLastError, (), return last_error(true))
RT(cudaPeekAtLastError, (), return last_error(false))

extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Stand-in H100");
  card->totalGlobalMem = kMemoryBytes;
  card->unifiedAddressing = 1;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  for (int axis = 0; axis < 3; ++axis) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                        unsigned long long, cudaDriverEntryPointQueryResult* result) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Memory

RT(cudaMalloc, (void** pointer, size_t size), return checked_allocate(pointer, size, current_device))
RT(cudaHostAlloc, (void** pointer, size_t size, unsigned), return checked_allocate(pointer, size, kPinned))
RT(cudaMallocHost, (void** pointer, size_t size), return checked_allocate(pointer, size, kPinned))
RT(cudaFree, (void* pointer), release(pointer))
RT(cudaFreeHost, (void* pointer), release(pointer))
RT(cudaMemGetInfo, (size_t* free, size_t* total), *free = *total = kMemoryBytes)
RT(cudaMemcpy, (void* to, const void* from, size_t size, cudaMemcpyKind), ++standin_waits; memmove(to, from, size))
RT(cudaMemcpyAsync, (void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream),
   ++standin_copies; enqueue(stream, [=] { memmove(to, from, size); }))
RT(cudaMemcpyPeerAsync, (void* to, int, const void* from, int, size_t size, cudaStream_t stream),
   cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream))
RT(cudaMemset, (void* to, int value, size_t size), memset(to, value, size))
RT(cudaMemsetAsync, (void* to, int value, size_t size, cudaStream_t stream),
   ++standin_copies; enqueue(stream, [=] { memset(to, value, size); }))
NOTHING(cudaHostRegister)
NOTHING(cudaHostUnregister)

extern "C" cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  const std::optional<int> device = device_holding(pointer);
  *found = {};
  if (device) found->type = device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  found->device = device ? std::max(*device, 0) : cudaInvalidDeviceId;
  found->devicePointer = found->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

// ---- Streams and events

RT(cudaStreamCreate, (cudaStream_t* stream), *stream = new CUstream_st{current_device})
RT(cudaStreamCreateWithFlags, (cudaStream_t* stream, unsigned), cudaStreamCreate(stream))
RT(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned, int), cudaStreamCreate(stream))
RT(cudaStreamGetPriority, (cudaStream_t, int* priority), *priority = 0)
RT(cudaStreamQuery, (cudaStream_t stream), if (stream_of(stream).busy_until > now()) return cudaErrorNotReady)
RT(cudaStreamSynchronize, (cudaStream_t stream),
   if (stream_of(stream).capture) return fail(cudaErrorStreamCaptureUnsupported);
   wait_until(stream_of(stream).busy_until))
RT(cudaDeviceSynchronize, (),
   if (open_captures) return fail(cudaErrorStreamCaptureUnsupported);
   wait_until(default_stream(current_device).busy_until))
RT(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void* data),
   enqueue(stream, [=] { function(data); }))
RT(cudaEventCreate, (cudaEvent_t* event), *event = new CUevent_st)
RT(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned), cudaEventCreate(event))
RT(cudaEventDestroy, (cudaEvent_t event), delete event)
RT(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream),
   *event = {std::max(now(), stream_of(stream).busy_until), stream_of(stream).capture})
RT(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned), cudaEventRecord(event, stream))
RT(cudaEventQuery, (cudaEvent_t event), if (event->time > now()) return cudaErrorNotReady)
RT(cudaEventSynchronize, (cudaEvent_t event), wait_until(event->time))
RT(cudaEventElapsedTime, (float* milliseconds, cudaEvent_t start, cudaEvent_t end),
   if (end->time > now()) return fail(cudaErrorNotReady);
   *milliseconds = (end->time - start->time) * 1e3)
NOTHING(cudaStreamDestroy)

// A stream that waits for an event from a capture joins that capture.
extern "C" cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  CUstream_st& stream = stream_of(handle);
  if (open_captures && event->capture && !stream.capture) {
    if (&stream == &default_stream(stream.device)) return fail(cudaErrorStreamCaptureImplicit);
    stream.capture = event->capture;
    stream.capture->streams.push_back(&stream);
  }
  stream.busy_until = std::max(stream.busy_until, event->time);
  return cudaSuccess;
}

// ---- Graphs

RT(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode* mode), std::swap(*mode, capture_mode))
RT(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode),
   static unsigned long long last_id;
   ++open_captures;
   stream->capture = new CUgraph_st{{}, {stream}, ++last_id})
RT(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph),
   --open_captures;
   *graph = stream->capture;
   for (CUstream_st* member : (*graph)->streams) member->capture = nullptr)
RT(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* status), *status = capture_status(stream))
RT(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count),
   *count = nodes ? 0 : graph->nodes.size())
RT(cudaGraphInstantiate, (cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long),
   *exec = new CUgraphExec_st{graph->nodes})
RT(cudaGraphInstantiateWithFlags, (cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long),
   cudaGraphInstantiate(exec, graph, 0))
RT(cudaGraphLaunch, (cudaGraphExec_t exec, cudaStream_t stream), for (Work& node : exec->nodes) enqueue(stream, node))
NOTHING(cudaGraphDestroy)
NOTHING(cudaGraphExecDestroy)
NOTHING(cudaGraphRetainUserObject)
NOTHING(cudaUserObjectCreate)
NOTHING(cudaUserObjectRelease)

extern "C" cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                                unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                                const cudaGraphEdgeData**, size_t* dependencies) {
  CUgraph_st* capture = stream_of(stream).capture;
  *status = capture_status(stream);
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

// ---- Kernels that nvcc has compiled. They are checked and counted, but do not run.

extern "C" void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

extern "C" void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  kernel_names()[function] = name;
}

extern "C" cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared,
                                        cudaStream_t stream) {
  const auto name = kernel_names().find(function);
  return launch(name == kernel_names().end() ? "?" : name->second, grid, block, arguments, shared, stream);
}

RT(__cudaLaunchKernel, (const void* function, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t s),
   return cudaLaunchKernel(function, grid, block, arguments, shared, s))
RT(cudaLaunchKernelExC, (const cudaLaunchConfig_t* c, const void* function, void** arguments),
   return cudaLaunchKernel(function, c->gridDim, c->blockDim, arguments, c->dynamicSmemBytes, c->stream))
RT(__cudaPushCallConfiguration, (dim3 grid, dim3 block, size_t shared, void* stream),
   pushed = {grid, block, shared, stream})
RT(__cudaPopCallConfiguration, (dim3* grid, dim3* block, size_t* shared, void** stream),
   *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream)
RT(__cudaGetKernel, (const void** kernel, const void* function), *kernel = function)
RT(cudaFuncGetAttributes, (cudaFuncAttributes* found, const void*),
   *found = {};
   found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock), found->numRegs = kRegisters;
   found->ptxVersion = found->binaryVersion = 90)
RT(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* count, const void*, int, size_t), *count = 4)
RT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int* count, const void*, int, size_t, unsigned), *count = 4)
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaUnregisterFatBinary)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaInitModule)
NOTHING(cudaFuncSetAttribute)
NOTHING(cudaProfilerStart)
NOTHING(cudaProfilerStop)

// ---- cuBLAS gives handles and does nothing else. The Makefile lists its other functions that PyTorch imports.

RT(cublasCreate_v2, (void** handle), *handle = calloc(1, 64))
RT(cublasLtCreate, (void** handle), *handle = calloc(1, 64))
RT(cublasLtMatmulAlgoGetHeuristic, (void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count),
   memset(result, 0, 96); *count = 1)
#include "cublas_names.h"
