// Reads the tuples that dropout_ext/backends/_native.py sends. Python has validated the tensors behind them.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "noise_call.h"

namespace dx {

using KeysTuple = std::tuple<int64_t, int64_t, uintptr_t, bool>;
using NoiseTuple = std::tuple<int, uint32_t, double, double, double, double>;
using GeometryTuple = std::tuple<int64_t, int64_t, int64_t, int64_t>;
using FusionTuple = std::tuple<uintptr_t, uintptr_t, int64_t, int, bool>;
using NoiseCallTuple =
    std::tuple<uintptr_t, uintptr_t, int64_t, int, KeysTuple, NoiseTuple, GeometryTuple, FusionTuple>;

// pybind11's own conversion of nested tuples takes longer than the kernel does on a small tensor.
template <class T>
void read(PyObject* object, T& value) {
  if constexpr (std::is_floating_point_v<T>) value = PyFloat_AsDouble(object);
  else value = T(PyLong_AsLongLong(object));
}

template <class... Items>
void read(PyObject* object, std::tuple<Items...>& items) {
  if (!PyTuple_Check(object) || PyTuple_GET_SIZE(object) != sizeof...(Items)) {
    throw pybind11::type_error("expected a tuple of " + std::to_string(sizeof...(Items)));
  }
  PyObject** next = &PyTuple_GET_ITEM(object, 0);
  std::apply([&](auto&... item) { (read(*next++, item), ...); }, items);
}

template <class Tuple>
Tuple read(pybind11::handle object) {
  Tuple items;
  read(object.ptr(), items);
  if (PyErr_Occurred()) throw pybind11::error_already_set();
  return items;
}

inline void* data(uintptr_t address) {
  if (!address) throw std::runtime_error("dropout_ext got a tensor whose storage has been freed");
  return reinterpret_cast<void*>(address);
}

inline Keys unpack(const KeysTuple& keys) {
  const auto& [seed, offset, words, per_sample] = keys;
  return {{uint64_t(seed), uint64_t(offset)}, reinterpret_cast<const uint64_t*>(words), per_sample};
}

inline NoiseCall unpack_noise_call(pybind11::handle packed) {
  const auto call = read<NoiseCallTuple>(packed);
  const auto& [x, out, x_stride, dtype, keys, noise, geometry, fusion] = call;
  const auto& [distribution, threshold, gain, gain_z, shift, shift_z] = noise;
  const auto& [samples, size, repeat, inner] = geometry;
  const auto& [bias, other, width, activation, backward] = fusion;
  return {data(x),
          data(out),
          x_stride,
          Dtype(dtype),
          unpack(keys),
          Distribution(distribution),
          threshold,
          {gain, gain_z, shift, shift_z},
          {samples, size, repeat, inner},
          {reinterpret_cast<const void*>(bias), reinterpret_cast<const void*>(other), width,
           Activation(activation), backward}};
}

}  // namespace dx
