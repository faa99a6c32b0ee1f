// DropConnect with a mask for each row. A thread loads eight columns once and uses them with four masks.
// Where that makes too few threads, each sum is cut into slices that the caller adds up; nothing is atomic.
#pragma once

#include "../dropconnect_call.h"
#include "divisor.cuh"
#include "launch.cuh"
#include "stream.cuh"

namespace dx::cuda {

constexpr int kMasksPerThread = 4;

// A matrix with `in` columns, read eight at a time.
template <class T>
struct Octets {
  const T* data;
  int64_t in;
  bool packable;

  static Octets of(const void* data, int64_t in) {
    return {static_cast<const T*>(data), in, in % kPackWidth<T> == 0 && uintptr_t(data) % 16 == 0};
  }

  // Column `in` is `last()`, and later ones are zero.
  template <class Last>
  DX_INLINE void load(int64_t row, int64_t octet, Last last, Wide<T> (&values)[8]) const {
    const T* from = data + row * in + 8 * octet;
    const int count = int(lesser(in - 8 * octet, int64_t(8)));
    if (packable && count == 8) {
      constexpr int kWidth = kPackWidth<T>;
      DX_UNROLL
      for (int first = 0; first < 8; first += kWidth) {
        const auto pack = Pack<T, kWidth>::load(from + first);
        DX_UNROLL
        for (int i = 0; i < kWidth; ++i) values[first + i] = pack[i];
      }
    } else {
      const Wide<T> extra = count < 8 ? last() : 0;
      DX_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = i < count ? Wide<T>(from[i]) : i == count ? extra : 0;
    }
  }
};

// A thread's work: one of `lanes` (which neighbouring threads take in turn), kMasksPerThread of `owners`, and
// one slice of the `steps` that it sums over.
struct Grid {
  Divisor lanes, groups;
  int64_t owners, steps, slices, steps_per_slice;

  struct Place {
    int64_t lane, owner, slice, begin, end;
    int owned;
  };

  static Grid of(int64_t lanes, int64_t owners, int64_t steps, int64_t slices) {
    return {Divisor::of(lanes), Divisor::of(ceil_div(owners, kMasksPerThread)), owners, steps, slices,
            ceil_div(steps, slices)};
  }

  int64_t threads() const { return lanes.value * groups.value * slices; }

  DX_INLINE Place place(uint64_t index) const {
    const uint64_t rest = lanes.quotient(index);
    const int64_t slice = groups.quotient(rest), owner = groups.remainder(rest) * kMasksPerThread;
    return {int64_t(lanes.remainder(index)), owner, slice, slice * steps_per_slice,
            lesser(steps, (slice + 1) * steps_per_slice), int(lesser(owners - owner, int64_t(kMasksPerThread)))};
  }
};

// Lanes are outputs, owners are rows of x, and steps are blocks of columns.
template <class T>
struct DropConnectKernel {
  static constexpr int kThreads = 128;

  Connections call;
  Octets<T> x, weight;
  Wide<T>* out;
  Grid grid;

  DX_INLINE void operator()(uint32_t block, uint32_t thread) const {
    const Grid::Place at = grid.place(uint64_t(block) * kThreads + thread);
    if (at.slice >= grid.slices) return;
    const Key key = call.keys.of_sample(0);
    const auto bias = [&] { return call.bias ? Wide<T>(static_cast<const T*>(call.bias)[at.lane]) : 0; };
    const uint64_t first = uint64_t(at.owner * call.out + at.lane) * grid.steps, row_stride = call.out * grid.steps;

    Wide<T> sums[kMasksPerThread] = {};
    for (int64_t octet = at.begin; octet < at.end; ++octet) {
      Wide<T> weights[8];
      weight.load(at.lane, octet, bias, weights);
      DX_UNROLL
      for (int n = 0; n < kMasksPerThread; ++n) {
        if (n >= at.owned) break;
        Wide<T> values[8];
        bool kept[8];
        x.load(at.owner + n, octet, [] { return Wide<T>(1); }, values);
        draw_noise<Distribution::bernoulli, 8>(key, call.threshold, 8 * (first + n * row_stride + octet), kept);
        // A dropped weight is multiplied by zero, so a NaN stays NaN.
        DX_UNROLL
        for (int i = 0; i < 8; ++i) sums[n] += (kept[i] ? weights[i] : weights[i] * 0) * values[i];
      }
    }
    DX_UNROLL
    for (int n = 0; n < kMasksPerThread; ++n) {
      if (n < at.owned) out[(at.slice * call.rows + at.owner + n) * call.out + at.lane] = sums[n] * Wide<T>(call.gain);
    }
  }
};

// Either gradient; lanes are blocks of columns. For x, owners are rows and steps are outputs, with the weight as
// `factors`. For the weight it is the other way round, and column `in` is the bias's gradient.
template <class T>
struct DropConnectGradientKernel {
  static constexpr int kThreads = 128;

  Connections call;
  const T* grad_out;
  Octets<T> factors;
  int64_t owner_stride, step_stride;  // in (row, output) pairs
  Wide<T>* out;
  Wide<T>* last_column;
  Grid grid;

  DX_INLINE void operator()(uint32_t block, uint32_t thread) const {
    const Grid::Place at = grid.place(uint64_t(block) * kThreads + thread);
    if (at.slice >= grid.slices) return;
    const Key key = call.keys.of_sample(0);

    Wide<T> sums[kMasksPerThread][8] = {};
    for (int64_t step = at.begin; step < at.end; ++step) {
      Wide<T> values[8];
      factors.load(step, at.lane, [] { return Wide<T>(1); }, values);
      DX_UNROLL
      for (int n = 0; n < kMasksPerThread; ++n) {
        if (n >= at.owned) break;
        const int64_t pair = (at.owner + n) * owner_stride + step * step_stride;
        const Wide<T> grad = Wide<T>(grad_out[pair]), dropped = grad * 0;
        bool kept[8];
        draw_noise<Distribution::bernoulli, 8>(key, call.threshold, 8 * (pair * grid.lanes.value + at.lane), kept);
        DX_UNROLL
        for (int i = 0; i < 8; ++i) sums[n][i] += (kept[i] ? grad : dropped) * values[i];
      }
    }
    DX_UNROLL
    for (int n = 0; n < kMasksPerThread; ++n) {
      if (n >= at.owned) break;
      const int64_t row = at.slice * grid.owners + at.owner + n;
      DX_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int64_t column = 8 * at.lane + i;
        if (column < call.in) out[row * call.in + column] = sums[n][i] * Wide<T>(call.gain);
        else if (column == call.in && last_column) last_column[row] = sums[n][i] * Wide<T>(call.gain);
      }
    }
  }
};

template <class Kernel>
void launch_on_grid(const Kernel& kernel, Queue queue) {
  launch(kernel, ceil_div(kernel.grid.threads(), Kernel::kThreads), queue);
}

template <class T>
void dropconnect_of(const Connections& call, Partials out, Queue queue) {
  launch_on_grid(DropConnectKernel<T>{call, Octets<T>::of(call.x, call.in), Octets<T>::of(call.weight, call.in),
                                      static_cast<Wide<T>*>(out.data),
                                      Grid::of(call.out, call.rows, call.row_blocks(), out.slices)},
                 queue);
}

template <class T>
void dropconnect_backward_of(const Connections& call, const ConnectionGradients& gradients, Queue queue) {
  struct Axis {
    int64_t size, stride;
  };
  const Axis rows{call.rows, call.out}, outputs{call.out, 1};
  const auto gradient = [&](Partials out, void* last_column, const void* factors, Axis owners, Axis steps) {
    if (!out.data) return;
    launch_on_grid(DropConnectGradientKernel<T>{call, static_cast<const T*>(gradients.grad_out),
                                                Octets<T>::of(factors, call.in), owners.stride, steps.stride,
                                                static_cast<Wide<T>*>(out.data), static_cast<Wide<T>*>(last_column),
                                                Grid::of(call.row_blocks(), owners.size, steps.size, out.slices)},
                   queue);
  };
  gradient(gradients.x, nullptr, call.weight, rows, outputs);
  gradient(gradients.weight, gradients.bias.data, call.x, outputs, rows);
}

}  // namespace dx::cuda
