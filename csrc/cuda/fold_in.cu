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
    const Block words = philox_block({call.keys[2 * i], call.keys[2 * i + 1]}, n | uint64_t(1) << 63);
    call.out[2 * i] = words.word[0] | uint64_t(words.word[1]) << 32;
    call.out[2 * i + 1] = words.word[2] | uint64_t(words.word[3]) << 32;
  }
};

void fold_in(const FoldInCall& call, Queue queue) {
  launch(FoldInKernel{call}, ceil_div(call.count, FoldInKernel::kThreads), queue);
}

}  // namespace dx::cuda
