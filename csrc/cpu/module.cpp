// dropout_ext._cpu: chooses an instruction set at run time and exposes its kernels.
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "../binding.h"
#include "../dropconnect_binding.h"
#include "kernels.h"

namespace py = pybind11;

namespace dx {

namespace baseline { extern const CpuKernels kernels; }
namespace avx2 { extern const CpuKernels kernels; }
namespace avx512 { extern const CpuKernels kernels; }
namespace neon { extern const CpuKernels kernels; }

namespace {

using InstructionSet = std::pair<std::string, const CpuKernels*>;

// Those that this processor runs, slowest first.
std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets = {{"baseline", &baseline::kernels}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2", &avx2::kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &avx512::kernels);
  }
#elif defined(__aarch64__)
  sets.emplace_back("neon", &neon::kernels);
#endif
  return sets;
}

const std::vector<InstructionSet> kSupported = supported();
const InstructionSet* active = &kSupported.back();

void select_instruction_set(const std::string& name) {
  for (const InstructionSet& set : kSupported) {
    if (set.first == name) {
      active = &set;
      return;
    }
  }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

// Faulting in a large fresh output 4 KiB at a time takes longer than the kernel does.
void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t(2 * kHugePage)) return;
  const uintptr_t first = (uintptr_t(start) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (uintptr_t(start) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Shorter kernels keep the GIL: taking it back can mean waiting out another thread's whole time slice.
constexpr int64_t kElementsWorthTheGil = 1 << 15;

void noise(py::handle packed, int threads) {
  const NoiseCall call = unpack_noise_call(packed);
  const CpuKernels& kernels = *active->second;
  const int64_t elements = call.geometry.samples * call.geometry.size;
  std::optional<py::gil_scoped_release> released;
  if (elements >= kElementsWorthTheGil) released.emplace();
  if (call.out != call.x) {
    with_dtype<uint16_t, uint16_t>(call.dtype,
                                   [&](auto element) { advise_huge_pages(call.out, elements * sizeof element); });
  }
  kernels.noise(call, threads);
}

template <auto Kernel, class ResultsTuple>
void dropconnect(const ConnectionsTuple& packed, const ResultsTuple& results, int threads) {
  const Connections call = unpack(packed);
  const auto kernel = active->second->*Kernel;
  std::optional<py::gil_scoped_release> released;
  if (call.rows * call.out * call.in >= kElementsWorthTheGil) released.emplace();
  kernel(call, unpack(results), threads);
}

// The addresses are those of the logits and of a SoftmaxSums.
void softmax_moments(std::array<uintptr_t, 6> at, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides,
                     bool first, int threads) {
  const auto floats = [&](int i) { return static_cast<float*>(data(at[i])); };
  const auto doubles = [&](int i) { return static_cast<double*>(data(at[i])); };
  const SoftmaxCall call = {floats(0), shape[0], shape[1], shape[2], shape[3],
                            {strides[0], strides[1], strides[2], strides[3]},
                            first, floats(1), doubles(2), doubles(3), doubles(4), static_cast<int32_t*>(data(at[5]))};
  const CpuKernels& kernels = *active->second;
  std::optional<py::gil_scoped_release> released;
  if (shape[0] * shape[1] * shape[2] * shape[3] >= kElementsWorthTheGil) released.emplace();
  kernels.softmax_moments(call, threads);
}

}  // namespace
}  // namespace dx

PYBIND11_MODULE(_cpu, m) {
  m.def("noise", dx::noise);
  m.def("dropconnect", dx::dropconnect<&dx::CpuKernels::dropconnect, dx::PartialsTuple>);
  m.def("dropconnect_backward", dx::dropconnect<&dx::CpuKernels::dropconnect_backward, dx::GradientsTuple>);
  m.def("softmax_moments", dx::softmax_moments);
  m.def("instruction_set", [] { return dx::active->first; });
  m.def("select_instruction_set", dx::select_instruction_set);
  m.def("supported_instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : dx::kSupported) names.push_back(set.first);
    return names;
  });
}
