// dropout_ext._cuda. A launch only queues work, so the GIL is kept.
#include "../binding.h"
#include "../dropconnect_binding.h"
#include "kernels.h"

PYBIND11_MODULE(_cuda, m) {
  m.def("noise", [](pybind11::handle call, std::pair<int, uintptr_t> queue) {
    dx::cuda::noise(dx::unpack_noise_call(call), {queue.first, queue.second});
  });
  m.def("dropconnect",
        [](const dx::ConnectionsTuple& call, const dx::PartialsTuple& out, std::pair<int, uintptr_t> queue) {
          dx::cuda::dropconnect(dx::unpack(call), dx::unpack(out), {queue.first, queue.second});
        });
  m.def("dropconnect_backward",
        [](const dx::ConnectionsTuple& call, const dx::GradientsTuple& gradients, std::pair<int, uintptr_t> queue) {
          dx::cuda::dropconnect_backward(dx::unpack(call), dx::unpack(gradients), {queue.first, queue.second});
        });
  m.def("check_device", dx::cuda::check_device);
}
