// dropout_ext._cpu: chooses an instruction set at run time and exposes its kernels.
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <future>
#include <optional>
#include <string>
#include <vector>

#include "../binding/add_norm.h"
#include "../binding/attention.h"
#include "../binding/dropconnect.h"
#include "../binding/noise.h"
#include "../binding/softmax_moments.h"
#include "kernels.h"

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

// Faulting in a large fresh output 4 KiB at a time takes longer than the kernel does. The advice also shortens a whole
// training step, with other work between the calls.
void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t(2 * kHugePage)) return;
  const uintptr_t first = (uintptr_t(start) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (uintptr_t(start) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Up to this many elements no kernel uses a second thread.
constexpr int64_t kElementsForOneThread = 1 << 13;
// Shorter kernels keep the GIL: taking it back can mean waiting out another thread's whole time slice.
constexpr int64_t kElementsWorthTheGil = 1 << 15;
constexpr int64_t kElementsWorthNewThreads = 1 << 22;

// A fork copies OpenMP's record of the calling thread's team but not the team, so using it would wait for ever.
bool forked = false;

// Calls `body(kernels, threads)` for a job of about this many elements on the device of `first`.
template <class Body>
void run(const Tensor& first, int64_t elements, const Body& body) {
  first.require_device(dlpack::kCpu);
  const CpuKernels& kernels = *active->second;
  const bool alone = elements <= kElementsForOneThread || (forked && elements < kElementsWorthNewThreads);
  const int threads = alone ? 1 : int(integer(call(Torch::loaded->get_num_threads)));
  std::optional<py::gil_scoped_release> released;
  if (elements >= kElementsWorthTheGil) released.emplace();
  // A new thread starts a team of its own.
  if (forked && threads > 1) return std::async(std::launch::async, [&] { body(kernels, threads); }).get();
  body(kernels, threads);
}

void noise(const Tensor& out, const NoiseCall& call) {
  run(out, out.count(), [&](const CpuKernels& kernels, int threads) {
    if (call.out != call.x.data) advise_huge_pages(call.out, out.count() * out.element_size());
    kernels.noise(call, threads);
  });
}

void add_norm(py::handle x, py::handle residual, py::handle parameters, py::handle options, py::handle out_object,
              py::handle sum_object) {
  const Tensor out(out_object, "the output");
  AddNormCall call;
  void* sum = read_add_norm(out, x, residual, parameters, options, sum_object, call);
  run(out, out.count(), [&](const CpuKernels& kernels, int threads) {
    advise_huge_pages(call.noise.out, out.count() * out.element_size());
    if (sum) advise_huge_pages(sum, out.count() * type_of(call.sum_dtype).bits / 8);
    kernels.add_norm(call, sum, threads);
  });
}

void add_norm_backward(py::handle grad_out, py::handle grad_sum, py::handle sum_object, py::handle x,
                       py::handle parameters, py::handle options, py::handle results) {
  const Tensor sum(sum_object, "the sum");
  AddNormCall call;
  const AddNormGradients to = read_add_norm_backward(sum, grad_out, grad_sum, x, parameters, options, results, call);
  run(sum, sum.count(), [&](const CpuKernels& kernels, int threads) {
    if (to.for_x) advise_huge_pages(to.for_x, sum.count() * type_of(call.x_dtype).bits / 8);
    if (to.for_residual) advise_huge_pages(to.for_residual, sum.count() * sum.element_size());
    kernels.add_norm_backward(call, to, threads);
  });
}

void dropconnect(const Tensor& x, const Connections& call, Partials out) {
  run(x, call.rows * call.out * call.in,
      [&](const CpuKernels& kernels, int threads) { kernels.dropconnect(call, out, threads); });
}

void dropconnect_backward(const Tensor& grad_out, const Connections& call, const ConnectionGradients& gradients) {
  run(grad_out, call.rows * call.out * call.in,
      [&](const CpuKernels& kernels, int threads) { kernels.dropconnect_backward(call, gradients, threads); });
}

void softmax_moments(py::handle logits_object, py::handle totals, bool first) {
  const Tensor logits(logits_object, "logits");
  const SoftmaxCall call = read_softmax_call(logits, totals, first);
  run(logits, logits.count(), [&](const CpuKernels& kernels, int threads) { kernels.softmax_moments(call, threads); });
}

void softmax_summary(py::handle mean_object, py::handle std, py::handle scores, py::handle totals, int64_t samples,
                     bool classes_last) {
  const Tensor mean(mean_object, "mean");
  const SummaryCall call = read_summary_call(mean, std, scores, totals, samples, classes_last);
  run(mean, 8 * mean.count(), [&](const CpuKernels& kernels, int threads) { kernels.softmax_summary(call, threads); });
}

template <bool IsBackward>
void attention(py::handle tensors, py::handle key, uint32_t threshold, double gain, bool causal, double scale,
               bool sampled) {
  const Tensor query(items(tensors, IsBackward ? AttentionCall::kOperands : AttentionCall::grad_out)[0], "query");
  const AttentionCall call = read_attention_call(query, tensors, key, threshold, gain, causal, scale, sampled);
  run(query, elements_of_equal_cost(call), [&](const CpuKernels& kernels, int threads) {
    // Results are dense, and their last stride is the size of an element.
    const auto advise = [&](AttentionCall::Operand result, int64_t elements) {
      advise_huge_pages(call.first_head[result].data, elements * call.first_head[result].column_stride);
    };
    if (IsBackward) {
      advise(call.grad_query, query.count());
      advise(call.grad_k, call.heads / call.group * call.keys * call.width);
      advise(call.grad_v, call.heads / call.group * call.keys * call.value_width);
    } else {
      advise(call.out, call.heads * call.queries * call.value_width);
      if (call.first_head[call.exact_out].data) advise(call.stats, call.heads * call.queries * (2 + call.value_width));
    }
    (IsBackward ? kernels.attention_backward : kernels.attention)(call, threads);
  });
}

}  // namespace
}  // namespace dx

PYBIND11_MODULE(_cpu, m) {
  dx::Torch::load();
  dx::define_noise<dx::noise>(m);
  m.attr("general_noise") = m.attr("noise");
  dx::define_dropconnect(m, dx::dropconnect, dx::dropconnect_backward);
  m.def("add_norm", dx::add_norm);
  m.def("add_norm_backward", dx::add_norm_backward);
  m.def("softmax_moments", dx::softmax_moments);
  m.def("softmax_summary", dx::softmax_summary);
  m.def("attention", dx::attention<false>);
  m.def("attention_backward", dx::attention<true>);

  m.def("note_fork", [] { dx::forked = true; });
  m.def("instruction_set", [] { return dx::active->first; });
  m.def("select_instruction_set", dx::select_instruction_set);
  m.def("supported_instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : dx::kSupported) names.push_back(set.first);
    return names;
  });
}
