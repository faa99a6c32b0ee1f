// Derives keys on the device, a thread for each.
#include "launch.cuh"

namespace dx::cuda {

struct FoldInKernel {
  static constexpr int kThreads = 32;
  FoldInCall call;

  DX_INLINE void operator()(uint32_t block, uint32_t thread) const {
    const int64_t i = int64_t(block) * kThreads + thread;
    if (i >= call.count) return;
    const uint64_t n = call.each_n ? call.each_n[i] : call.n;
    const Key key = folded({call.keys[2 * i], call.keys[2 * i + 1]}, n);
    call.out[2 * i] = key.seed;
    call.out[2 * i + 1] = key.offset;
  }
};

void fold_in(const FoldInCall& call, Queue queue) {
  launch(FoldInKernel{call}, ceil_div(call.count, FoldInKernel::kThreads), queue);
}

}  // namespace dx::cuda
