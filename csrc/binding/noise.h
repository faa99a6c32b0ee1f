// Turns Python's arguments into calls of the elementwise kernel. dropout_ext/_ops/noise.py describes them.
#pragma once

#include <algorithm>
#include <cstring>

#include "tensor.h"

namespace dx {

// The dimensions of the output from the outermost to the innermost, without those of size 1.
class MemoryOrder {
 public:
  MemoryOrder(const Tensor& out, int64_t samples) : out_(out), first_(samples > 1) {
    for (int dim = 0; dim < out.rank(); ++dim) {
      if (out.size(dim) == 1) continue;
      if (rank_ == Strided::kMostDimensions) out.fail("has too many dimensions");
      int place = rank_++;
      for (; place > 0 && out.stride(dims_[place - 1]) < out.stride(dim); --place) dims_[place] = dims_[place - 1];
      dims_[place] = dim;
    }
    int64_t step = 1;
    for (int place = rank_ - 1; place >= 0; step *= out.size(dims_[place--])) {
      if (out.stride(dims_[place]) != step) out.fail("has to be dense");
    }
    if (first_ && (!rank_ || dims_[0] != 0 || out.size(0) != samples)) out.fail("has to have its samples outermost");
  }

  // How to find the elements of an input in this order. Neighbouring dimensions merge where they can.
  void describe(const Tensor& input, Strided& to) const {
    input.require_shape_of(out_);
    to.dtype = input.dtype();
    to.data = input.strided(out_, type_of(to.dtype));
    to.sample_stride = first_ ? input.stride(0) : 0;
    to.rank = 1, to.sizes[0] = 1, to.strides[0] = 1;
    for (int place = rank_ - 1; place >= first_; --place) {
      const int64_t size = input.size(dims_[place]), stride = input.stride(dims_[place]);
      const int top = to.rank - 1;
      if (to.sizes[top] == 1) to.sizes[top] = size, to.strides[top] = stride;
      else if (stride == to.sizes[top] * to.strides[top]) to.sizes[top] *= size;
      else to.sizes[to.rank] = size, to.strides[to.rank++] = stride;
    }
  }

 private:
  const Tensor& out_;
  const int first_;  // the place of a sample's outermost dimension
  int rank_ = 0, dims_[Strided::kMostDimensions];
};

inline Activation read_activation(py::handle name) {
  if (name.is_none()) return Activation::none;
  const char* text = PyUnicode_AsUTF8(name.ptr());
  if (!text) throw py::error_already_set();
  const char* const names[] = {"relu", "gelu", "gelu_tanh", "silu"};  // in the order of Activation
  for (int index = 0; index < 4; ++index) {
    if (!std::strcmp(text, names[index])) return Activation(index + 1);
  }
  throw py::value_error(std::string("unknown activation ") + text);
}

inline Window read_window(py::handle numbers) {
  Window window{};
  if (numbers.is_none()) return window;
  PyObject* const* item = items(numbers, 1 + 2 * Window::kMostCuts);
  window.given = true;
  window.first = integer(*item++);
  for (Window::Cut& cut : window.cuts) {
    cut = {integer(item[0]), integer(item[1])};
    if (cut.span < 1) throw py::value_error("a window's spans have to be positive");
    item += 2;
  }
  return window;
}

// `fusion` is None or (bias, other, activation, backward).
inline void read_noise_call(const Tensor& out, py::handle x, py::handle key, py::handle noise, py::handle geometry,
                            py::handle fusion, NoiseCall& call) {
  PyObject* const* sizes = items(geometry, 5);
  const auto [samples, size, repeat, inner] =
      call.geometry = {integer(sizes[0]), integer(sizes[1]), integer(sizes[2]), integer(sizes[3])};
  if (std::min({samples, size, repeat, inner}) < 1 || out.required().count() != samples * size ||
      size % (repeat * inner)) {
    out.fail("does not suit the geometry");
  }
  call.window = read_window(sizes[4]);

  PyObject* const* terms = items(noise, 6);
  call.distribution = Distribution(integer(terms[0]));
  call.threshold = uint32_t(integer(terms[1]));
  call.affine = {real(terms[2]), real(terms[3]), real(terms[4]), real(terms[5])};

  call.dtype = out.dtype();
  call.out = out.strided(out, type_of(call.dtype));
  call.keys = read_keys(key, out, samples);
  const MemoryOrder order(out, samples);
  order.describe(Tensor(x, "x").required(), call.x);

  Fusion& parts = call.fusion;
  parts.bias = parts.other.data = nullptr;
  parts.width = 1, parts.activation = Activation::none, parts.backward = false;
  if (!fusion.is_none()) {
    PyObject* const* item = items(fusion, 4);
    if (const Tensor bias(item[0], "bias"); bias) {
      parts.width = bias.required(1).count();
      parts.bias = bias.contiguous(out, type_of(call.x.dtype), parts.width);
    }
    if (const Tensor other(item[1], "the residual or the gradient"); other) order.describe(other, parts.other);
    parts.activation = read_activation(item[2]);
    parts.backward = item[3] == Py_True;
    if (parts.any() && (samples > 1 || repeat > 1)) out.fail("cannot be fused with samples or a shared mask");
    if (parts.backward && (!parts.other.data || parts.activation == Activation::none)) {
      out.fail("is a gradient, which needs grad_out and an activation");
    }
  }
  const auto is_double = [](Dtype dtype) { return dtype == Dtype::float64; };
  if (is_double(call.x.dtype) != is_double(call.dtype) ||
      (parts.other.data && is_double(parts.other.dtype) != is_double(call.dtype))) {
    out.fail("and its inputs have to be all float64, or none of them");
  }
}

// Defines a module's `noise(x, out, key, noise, geometry, fusion)`, which calls `Run(out, call)`.
template <void (*Run)(const Tensor& out, const NoiseCall& call)>
void define_noise(py::module_& module) {
  module.add_object("noise", fast_function([](PyObject* const* arguments, Py_ssize_t count, PyObject*) {
    if (count != 6) throw py::type_error("noise takes six arguments");
    const Tensor out(arguments[1], "the output");
    NoiseCall call;
    read_noise_call(out, arguments[0], arguments[2], arguments[3], arguments[4], arguments[5], call);
    Run(out, call);
    return py::none();
  }));
}

}  // namespace dx
