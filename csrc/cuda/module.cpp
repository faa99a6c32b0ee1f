// dropout_ext._cuda. A launch only queues work, so the GIL is kept.
#include "../binding/dropconnect.h"
#include "../binding/noise.h"
#include "kernels.h"

namespace dx {
namespace {

cuda::Queue queue_for(const Tensor& first) { return {first.device_index(), uintptr_t(first.current_stream())}; }

void noise(const Tensor& out, const NoiseCall& call) {
  if (!call.is_dense() || call.window.given) out.fail("needs inputs of its own layout and dtype, and a whole mask");
  cuda::noise(call, queue_for(out));
}

// `n` is one integer for all keys, or a tensor with one for each.
void fold_in(py::handle keys_object, py::handle n, py::handle out) {
  const Tensor keys(keys_object, "the key");
  const int64_t count = keys.required().count() / 2;
  const auto words = [&](const Tensor& tensor, int64_t each) {
    return static_cast<uint64_t*>(tensor.required().contiguous(keys, kInt64, each * count));
  };
  const bool by_value = PyLong_Check(n.ptr());
  cuda::fold_in({words(keys, 2), by_value ? nullptr : words({n, "n"}, 1), by_value ? uint64_t(integer(n)) : 0,
                 words({out, "the output"}, 2), count},
                queue_for(keys));
}

}  // namespace
}  // namespace dx

PYBIND11_MODULE(_cuda, m) {
  using namespace dx;
  Torch::load();
  define_noise<noise>(m);
  m.def("fold_in", fold_in);
  define_dropconnect(
      m, [](const Tensor& x, const Connections& call, Partials out) { cuda::dropconnect(call, out, queue_for(x)); },
      [](const Tensor& grad_out, const Connections& call, const ConnectionGradients& gradients) {
        cuda::dropconnect_backward(call, gradients, queue_for(grad_out));
      });
  m.def("check_device", cuda::check_device);
}
