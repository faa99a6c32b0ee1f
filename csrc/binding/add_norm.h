// Turns Python's arguments into calls of the add-and-norm kernels. dropout_ext/_ops/add_norm.py describes them.
#pragma once

#include "../add_norm_call.h"
#include "noise.h"

namespace dx {

// `dense` is the output in forward and the sum in backward, and `input` is x or the output's gradient.
// `parameters` is (weight, bias, x_bias, scale), and `options` is (key, noise, geometry, rms, eps).
inline void read_add_norm_call(const Tensor& dense, py::handle input, const Tensor& other, py::handle parameters,
                               py::handle options, AddNormCall& call) {
  PyObject* const* option = items(options, 5);
  read_noise_call(dense, input, option[0], option[1], option[2], py::none(), call.noise);
  if (!dense.rank() || call.noise.geometry.samples != 1) dense.fail("has to have rows, of one sample");
  dense.contiguous(dense, type_of(call.noise.dtype), dense.count());
  call.width = dense.size(dense.rank() - 1);
  call.rms = option[3] == Py_True;
  call.eps = real(option[4]);

  call.other.data = nullptr;
  if (other) MemoryOrder(dense, 1).describe(other, call.other);
  for (const Strided* rows : {&call.noise.x, &call.other}) {
    if (rows->data && call.width > 1 && rows->strides[0] != 1) dense.fail("needs inputs with contiguous rows");
  }

  PyObject* const* item = items(parameters, 4);
  for (Columns* columns : {&call.weight, &call.bias, &call.x_bias, &call.scale}) {
    const Tensor values(*item++, "a parameter");
    *columns = {nullptr, values ? values.dtype() : call.noise.dtype};
    if (!(sum_type_of(columns->dtype) == sum_type_of(call.noise.dtype))) {
      values.fail("has to be float64 exactly if the other tensors are");
    }
    columns->data = values.contiguous(dense, type_of(columns->dtype), call.width);
  }
}

inline void set_dtypes(const Tensor& dense, Dtype x, Dtype sum, Dtype out, AddNormCall& call) {
  const bool widened = sum == Dtype::float32 && x != Dtype::float64;
  if ((x != sum && !widened) || (out != x && out != sum) || (call.other.data && call.other.dtype != sum)) {
    dense.fail("and the other tensors have dtypes that the kernel cannot mix");
  }
  call.x_dtype = x, call.sum_dtype = sum, call.out_dtype = out;
}

// Returns where the sum goes, if anywhere.
inline void* read_add_norm(const Tensor& out, py::handle x, py::handle residual, py::handle parameters,
                           py::handle options, py::handle sum, AddNormCall& call) {
  read_add_norm_call(out, x, {residual, "residual"}, parameters, options, call);
  const Dtype x_dtype = call.noise.x.dtype;
  set_dtypes(out, x_dtype, call.other.data ? call.other.dtype : x_dtype, call.noise.dtype, call);
  return Tensor(sum, "the sum").contiguous(out, type_of(call.sum_dtype), out.count());
}

// `results` is (for_x, for_residual, for_parameters).
inline AddNormGradients read_add_norm_backward(const Tensor& sum, py::handle grad_out, py::handle grad_sum,
                                               py::handle x_object, py::handle parameters, py::handle options,
                                               py::handle results, AddNormCall& call) {
  read_add_norm_call(sum, grad_out, {grad_sum, "the sum's gradient"}, parameters, options, call);
  PyObject* const* result = items(results, 3);
  const Tensor x(x_object, "x"), for_x(result[0], "the gradient for x"), for_residual(result[1], "a gradient");
  const Tensor for_parameters(result[2], "the parameters' gradients");
  const Dtype out_dtype = call.noise.x.dtype, x_dtype = for_x ? for_x.dtype() : x ? x.dtype() : out_dtype;
  set_dtypes(sum, x_dtype, call.noise.dtype, out_dtype, call);
  const int64_t count = for_parameters ? for_parameters.required(2).size(0) : 0;
  if (count == 1 || count > 4 || (count == 4) != bool(x)) for_parameters.fail("have 2 or 3 rows, or 4 if x is given");
  return {x.contiguous(sum, type_of(x_dtype), sum.count()), for_x.contiguous(sum, type_of(x_dtype), sum.count()),
          for_residual.contiguous(sum, type_of(call.sum_dtype), sum.count()),
          for_parameters.contiguous(sum, sum_type_of(x_dtype), count * call.width), int(count)};
}

}  // namespace dx
