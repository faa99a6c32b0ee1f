#include "noise.cuh"

namespace dx::cuda {

void noise(const NoiseCall& call, Queue queue) {
  with_dtype<__half, __nv_bfloat16>(call.dtype, [&](auto element) { noise_of<decltype(element)>(call, queue); });
}

void check_device(int device) {
  check_runs_on<NoiseKernel<float, Distribution::bernoulli, MaskShape::full, AffineStep<float>>>(device);
}

}  // namespace dx::cuda
