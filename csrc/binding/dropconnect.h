// Turns Python's arguments into calls of the DropConnect kernels. dropout_ext/_ops/dropconnect.py describes them.
#pragma once

#include "../dropconnect_call.h"
#include "tensor.h"

namespace dx {

// `terms` has the shape (slices, ...), with `count` sums in each slice.
inline Partials read_partials(py::handle terms, const Tensor& first, int64_t count) {
  const Tensor sums(terms, "a result");
  if (!sums) return {nullptr, 0};
  const int64_t slices = sums.required().rank() ? sums.size(0) : 0;
  return {sums.contiguous(first, sum_type_of(first.dtype()), slices * count), slices};
}

inline Connections read_connections(const Tensor& first, const Tensor& x, const Tensor& weight, const Tensor& bias,
                                    py::handle key, uint32_t threshold, double gain, int64_t in, int64_t out) {
  const dlpack::Type type = type_of(first.dtype());
  const int64_t rows = first.size(0);
  return {x.contiguous(first, type, rows * in), weight.contiguous(first, type, out * in),
          bias.contiguous(first, type, out), first.dtype(), read_keys(key, first), threshold, gain, rows, in, out};
}

// Defines both functions of a module. `forward` and `backward` run a kernel on the device of their first argument.
template <class Forward, class Backward>
void define_dropconnect(py::module_& module, Forward forward, Backward backward) {
  module.def("dropconnect", [=](py::handle x_object, py::handle weight_object, py::handle bias, py::handle key,
                                uint32_t threshold, double gain, py::handle out) {
    const Tensor x(x_object, "x"), weight(weight_object, "weight");
    const int64_t in = x.required(2).size(1), outputs = weight.required(2).size(0);
    const Connections call = read_connections(x, x, weight, {bias, "bias"}, key, threshold, gain, in, outputs);
    const Partials sums = read_partials(out, x, call.rows * outputs);
    if (!sums.data) x.fail("has no result to go to");
    forward(x, call, sums);
  });
  module.def("dropconnect_backward",
             [=](py::handle grad_object, py::handle x_object, py::handle weight_object, py::handle key,
                 uint32_t threshold, double gain, py::handle for_x, py::handle for_weight, py::handle for_bias) {
    const Tensor grad_out(grad_object, "grad_out"), x(x_object, "x"), weight(weight_object, "weight");
    const int64_t outputs = grad_out.required(2).size(1), in = (x ? x : weight).required(2).size(1);
    const Connections call = read_connections(grad_out, x, weight, {py::none(), "bias"}, key, threshold, gain, in, outputs);
    const ConnectionGradients gradients = {grad_out.contiguous(grad_out, type_of(call.dtype), call.rows * outputs),
                                           read_partials(for_x, grad_out, call.rows * in),
                                           read_partials(for_weight, grad_out, outputs * in),
                                           read_partials(for_bias, grad_out, outputs)};
    if (bool(weight) != bool(gradients.x.data) || bool(x) != bool(gradients.weight.data) ||
        gradients.weight.slices != gradients.bias.slices) {
      grad_out.fail("needs one result for x if there is a weight, and two for the parameters if there is an x");
    }
    backward(grad_out, call, gradients);
  });
}

}  // namespace dx
