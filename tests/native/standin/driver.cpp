// The functions of the CUDA driver that Triton and PyTorch's run-time compiled kernels call.
#include <cstring>
#include <string>

#include "machine.h"

using namespace standin;

// A function belongs to the context in which its module was loaded.
struct CUfunc_st {
  std::string name;
  int device;
};

namespace {

// A context, or a module, is the address of its device's default stream.
template <class Handle>
Handle handle_for(int device) {
  return reinterpret_cast<Handle>(&default_stream(device));
}

int device_of(void* handle) { return static_cast<CUstream_st*>(handle)->device; }

}  // namespace

// Defines a function that succeeds unless its body returns.
#define CU(name, parameters, ...) \
  extern "C" CUresult name parameters { __VA_ARGS__; return CUDA_SUCCESS; }

CU(cuDriverGetVersion, (int* version), *version = kVersion)
CU(cuGetErrorString, (CUresult, const char** text), *text = "refused by the stand-in")
CU(cuGetExportTable, (const void**, const CUuuid*), return CUDA_ERROR_NOT_SUPPORTED)  // NVRTC and CUPTI ask
CU(cuDeviceGet, (CUdevice* device, int index), *device = index)
CU(cuDeviceGetCount, (int* count), *count = device_count())
CU(cuDeviceGetAttribute, (int* value, CUdevice_attribute which, CUdevice), *value = attribute(which))
CU(cuDevicePrimaryCtxGetState, (CUdevice, unsigned* flags, int* active), *flags = 0, *active = 1)
CU(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device), *context = handle_for<CUcontext>(device))
CU(cuCtxGetCurrent, (CUcontext* context), *context = handle_for<CUcontext>(current_device))
CU(cuCtxSetCurrent, (CUcontext context), if (context) current_device = device_of(context))
CU(cuCtxGetDevice, (CUdevice* device), *device = current_device)
CU(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status),
   *status = stream_of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CU(cuModuleLoadData, (CUmodule* module, const void*), *module = handle_for<CUmodule>(current_device))
CU(cuModuleLoad, (CUmodule* module, const char*), cuModuleLoadData(module, nullptr))
CU(cuModuleGetFunction, (CUfunction* function, CUmodule module, const char* name),
   *function = new CUfunc_st{name, device_of(module)})
CU(cuFuncGetAttribute, (int* value, CUfunction_attribute which, CUfunction),
   *value = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? kRegisters : 0;
   if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = attribute(cudaDevAttrMaxThreadsPerBlock))
NOTHING(cuInit)
NOTHING(cuModuleUnload)
NOTHING(cuFuncSetAttribute)
NOTHING(cuFuncSetCacheConfig)
NOTHING(cuCtxGetLimit)
NOTHING(cuCtxSetLimit)

extern "C" CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                                   unsigned block_y, unsigned block_z, unsigned shared, CUstream stream,
                                   void** arguments, void**) {
  if (function->device != current_device) return CUDA_ERROR_INVALID_HANDLE;
  if (launch(function->name.c_str(), {x, y, z}, {block_x, block_y, block_z}, arguments, shared, stream)) {
    return CUresult(last_error(true));
  }
  if (standin_on_driver_launch) standin_on_driver_launch(function, stream, x, y, z, arguments);
  return CUDA_SUCCESS;
}

CU(cuLaunchKernelEx, (const CUlaunchConfig* c, CUfunction function, void** arguments, void**),
   return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                         c->sharedMemBytes, c->hStream, arguments, nullptr))

extern "C" CUresult cuPointerGetAttribute(void* data, CUpointer_attribute which, CUdeviceptr pointer) {
  const std::optional<int> device = device_holding(reinterpret_cast<void*>(pointer));
  if (!device) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *static_cast<CUdeviceptr*>(data) = pointer;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *static_cast<int*>(data) = *device;
  if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
    *static_cast<unsigned*>(data) = device == kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}

// This form gives zeros for an unknown pointer, and no error.
extern "C" CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** data,
                                           CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; ++i) {
    const size_t size = which[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? sizeof pointer : sizeof(int);
    if (cuPointerGetAttribute(data[i], which[i], pointer)) memset(data[i], 0, size);
  }
  return CUDA_SUCCESS;
}
