#include "dropconnect.cuh"

namespace dx::cuda {

void dropconnect(const Connections& call, Partials out, Queue queue) {
  with_dtype<__half, __nv_bfloat16>(call.dtype,
                                    [&](auto element) { dropconnect_of<decltype(element)>(call, out, queue); });
}

void dropconnect_backward(const Connections& call, const ConnectionGradients& gradients, Queue queue) {
  with_dtype<__half, __nv_bfloat16>(
      call.dtype, [&](auto element) { dropconnect_backward_of<decltype(element)>(call, gradients, queue); });
}

}  // namespace dx::cuda
