// Turns Python's arguments into calls of the softmax kernels. dropout_ext/_ops/softmax_moments.py describes them.
#pragma once

#include "../softmax_call.h"
#include "tensor.h"

namespace dx {

inline SoftmaxSums read_softmax_sums(const Tensor& first, py::handle tuple) {
  PyObject* const* totals = items(tuple, 5);
  const Tensor origin(totals[0], "the origin");
  const int64_t count = origin.required(3).count(), positions = count / origin.size(1);
  const auto total = [&](int index, dlpack::Type type, int64_t elements) {
    return Tensor(totals[index], "a running sum").required().contiguous(first, type, elements);
  };
  const dlpack::Type wide = type_of(Dtype::float64);
  return {origin.size(0), origin.size(1), origin.size(2),
          static_cast<float*>(total(0, type_of(Dtype::float32), count)),
          static_cast<double*>(total(1, wide, count)),
          static_cast<double*>(total(2, wide, count)),
          static_cast<double*>(total(3, wide, positions)),
          static_cast<int32_t*>(total(4, kInt32, count))};
}

inline SoftmaxCall read_softmax_call(const Tensor& logits, py::handle totals, bool first) {
  const SoftmaxSums sums = read_softmax_sums(logits.required(4), totals);
  if (logits.size(1) != sums.outer || logits.size(2) != sums.classes || logits.size(3) != sums.inner) {
    logits.fail("do not have the shape of the sums");
  }
  return {sums, static_cast<const float*>(logits.strided(logits, type_of(Dtype::float32))), logits.size(0),
          {logits.stride(0), logits.stride(1), logits.stride(2), logits.stride(3)}, first};
}

inline SummaryCall read_summary_call(const Tensor& mean, py::handle std, py::handle scores, py::handle totals,
                                     int64_t samples, bool classes_last) {
  const SoftmaxSums sums = read_softmax_sums(mean, totals);
  const int64_t positions = sums.outer * sums.inner;
  const auto result = [&](const Tensor& x, int64_t each) {
    return static_cast<float*>(x.required().contiguous(mean, type_of(Dtype::float32), positions * each));
  };
  return {sums, samples, result(mean, sums.classes), result(Tensor(std, "std"), sums.classes),
          result(Tensor(scores, "scores"), 4), classes_last};
}

}  // namespace dx
