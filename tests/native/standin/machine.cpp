#include "machine.h"

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

long standin_launches, standin_copies, standin_waits, standin_computes = 1, standin_first_block;
decltype(standin_on_launch) standin_on_launch;
decltype(standin_on_driver_launch) standin_on_driver_launch;

namespace standin {
namespace {

// Smaller blocks come from malloc, where AddressSanitizer guards their ends. Larger ones take no memory until touched.
constexpr size_t kMappedBytes = 64 << 20;
constexpr double kCyclesASecond = 1.98e9, kSecondsAKernel = 2e-6;

struct Block {
  size_t size;
  int device;
};

thread_local cudaError_t error_of_thread;
std::mutex blocks_lock;
auto& blocks = *new std::map<uintptr_t, Block>;  // PyTorch still frees memory while the process exits

}  // namespace

thread_local int current_device;

int device_count() {
  static const int count = atoi(getenv("STANDIN_DEVICES"));
  return count;
}

// An H100's.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrClockRate: return int(kCyclesASecond / 1e3);
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    default: return 0;
  }
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

cudaError_t fail(cudaError_t error) { return error_of_thread = error; }

cudaError_t last_error(bool clears) { return clears ? std::exchange(error_of_thread, cudaSuccess) : error_of_thread; }

CUstream_st& default_stream(int device) {
  static CUstream_st streams[] = {{0}, {1}};
  return streams[device];
}

CUstream_st& stream_of(void* handle) {
  const bool is_default = uintptr_t(handle) <= uintptr_t(cudaStreamPerThread);
  return is_default ? default_stream(current_device) : *static_cast<CUstream_st*>(handle);
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  if (size >= kMappedBytes) {
    *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  } else if (posix_memalign(pointer, 512, size)) {
    return fail(cudaErrorMemoryAllocation);
  }
  const std::lock_guard guard(blocks_lock);
  blocks[uintptr_t(*pointer)] = {size, device};
  return cudaSuccess;
}

void release(void* pointer) {
  const std::lock_guard guard(blocks_lock);
  if (const auto block = blocks.extract(uintptr_t(pointer))) {
    if (block.mapped().size >= kMappedBytes) munmap(pointer, block.mapped().size);
    else free(pointer);
  }
}

std::optional<int> device_holding(const void* pointer) {
  const std::lock_guard guard(blocks_lock);
  const auto next = blocks.upper_bound(uintptr_t(pointer));
  if (next == blocks.begin()) return {};
  const auto& [start, block] = *std::prev(next);
  return uintptr_t(pointer) <= start + block.size ? std::optional(block.device) : std::nullopt;
}

void enqueue(void* stream, Work work) {
  if (CUgraph_st* graph = stream_of(stream).capture) graph->nodes.push_back(std::move(work));
  else if (standin_computes) work();
}

void wait_until(double time) {
  ++standin_waits;
  std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
}

cudaError_t launch(const char* name, dim3 grid, dim3 block, void** arguments, size_t shared, void* handle) {
  const auto within = [](size_t size, int limit) { return 0 < size && size <= size_t(attribute(limit)); };
  if (!within(grid.x, cudaDevAttrMaxGridDimX) || !within(grid.y, cudaDevAttrMaxGridDimY) ||
      !within(grid.z, cudaDevAttrMaxGridDimZ) ||
      !within(size_t(block.x) * block.y * block.z, cudaDevAttrMaxThreadsPerBlock) ||
      (shared && !within(shared, cudaDevAttrMaxSharedMemoryPerBlockOptin))) {
    return fail(cudaErrorInvalidConfiguration);
  }
  CUstream_st& stream = stream_of(handle);
  if (stream.device != current_device) return fail(cudaErrorInvalidResourceHandle);
  ++standin_launches;
  if (standin_on_launch) standin_on_launch(name, current_device, handle);
  if (standin_computes && !stream.capture) {
    const bool sleeps = strstr(name, "spin_kernel");  // torch.cuda._sleep
    const double seconds = sleeps ? *static_cast<int64_t*>(arguments[0]) / kCyclesASecond : kSecondsAKernel;
    stream.busy_until = std::max(stream.busy_until, now()) + seconds;
  }
  return cudaSuccess;
}

}  // namespace standin
