// Reads the DropConnect tuples that dropout_ext/backends/_native.py sends.
#pragma once

#include <pybind11/stl.h>

#include <optional>

#include "binding.h"
#include "dropconnect_call.h"

namespace dx {

using Address = std::optional<uintptr_t>;
using ConnectionsTuple =
    std::tuple<Address, Address, Address, int, KeysTuple, uint32_t, double, int64_t, int64_t, int64_t>;
using PartialsTuple = std::tuple<Address, int64_t>;
using GradientsTuple = std::tuple<uintptr_t, PartialsTuple, PartialsTuple, PartialsTuple>;

inline void* pointer(Address address) { return address ? data(*address) : nullptr; }

inline Connections unpack(const ConnectionsTuple& call) {
  const auto& [x, weight, bias, dtype, keys, threshold, gain, rows, in, out] = call;
  return {pointer(x), pointer(weight), pointer(bias), Dtype(dtype), unpack(keys), threshold, gain, rows, in, out};
}

inline Partials unpack(const PartialsTuple& partials) {
  const auto& [address, slices] = partials;
  return {pointer(address), slices};
}

inline ConnectionGradients unpack(const GradientsTuple& gradients) {
  const auto& [grad_out, x, weight, bias] = gradients;
  return {data(grad_out), unpack(x), unpack(weight), unpack(bias)};
}

}  // namespace dx
