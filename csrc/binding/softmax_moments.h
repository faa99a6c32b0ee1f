// Turns Python's arguments into a call of the softmax kernel. dropout_ext/_ops/softmax_moments.py describes them.
#pragma once

#include "../softmax_call.h"
#include "tensor.h"

namespace dx {

inline SoftmaxCall read_softmax_call(const Tensor& logits, py::handle origin, py::handle sums, py::handle squares,
                                     py::handle entropy, py::handle votes, bool first) {
  const dlpack::Type narrow = type_of(Dtype::float32), wide = type_of(Dtype::float64);
  const int64_t positions = logits.required(4).size(1) * logits.size(3), count = positions * logits.size(2);
  const auto total = [&](py::handle object, dlpack::Type type, int64_t elements) {
    return Tensor(object, "a running sum").required().contiguous(logits, type, elements);
  };
  return {static_cast<const float*>(logits.strided(logits, narrow)),
          logits.size(0), logits.size(1), logits.size(2), logits.size(3),
          {logits.stride(0), logits.stride(1), logits.stride(2), logits.stride(3)},
          first,
          static_cast<float*>(total(origin, narrow, count)),
          static_cast<double*>(total(sums, wide, count)),
          static_cast<double*>(total(squares, wide, count)),
          static_cast<double*>(total(entropy, wide, positions)),
          static_cast<int32_t*>(total(votes, kInt32, count))};
}

}  // namespace dx
