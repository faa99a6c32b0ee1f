#pragma once

#include <omp.h>

#include "../portable.h"

namespace dx::DX_ISA {

// Calls `body(begin, end)` on even shares of [0, items), from at most `workers` threads.
template <class Body>
void parallel_for(int64_t items, int64_t workers, int threads, const Body& body) {
  workers = lesser(lesser(workers, items), int64_t(threads));
  if (workers <= 1) return body(0, items);
  // The team is always PyTorch's whole one: libgomp ends and restarts threads when the size changes.
#pragma omp parallel num_threads(threads)
  {
    const int64_t shares = lesser(workers, int64_t(omp_get_num_threads())), share = omp_get_thread_num();
    if (share < shares) body(items * share / shares, items * (share + 1) / shares);
  }
}

}  // namespace dx::DX_ISA
