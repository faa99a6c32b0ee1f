// Dropout, a residual sum and its norm. Each row crosses memory once, and the other passes over it stay in the cache.
//
// X, S and O are the element types of x, of the sum and of the normalised output.
#pragma once

#include "../add_norm_call.h"
#include "panel.h"
#include "parallel.h"
#include "rows.h"

#define DX_ALWAYS __attribute__((always_inline))

namespace dx::DX_ISA {

// A row is normalised as `(value - pivot) * factor + shift`.
template <class Scalar>
struct Statistics {
  Scalar pivot, factor, shift;
  Scalar along_ones, along_row;  // for backward: the parts of the gradient along a row of ones, and along this row

  // From the sums of `value - pivot` and of its square, which start with a pivot of zero. If the mean proves larger than
  // the spread, the variance has lost digits, so `add_again` takes the sums once more with the mean as the pivot.
  template <int Sums, class AddAgain>
  DX_INLINE void find(const AddNormCall& call, double per_column, double (&sums)[Sums], AddAgain add_again) {
    double mean = call.rms ? 0 : sums[0] * per_column, variance = sums[1] * per_column - mean * mean;
    pivot = 0;
    if (__builtin_expect(!(mean * mean <= variance && variance < __builtin_inf()), 0) && !call.rms) {
      add_again(pivot = mean);
      mean = sums[0] * per_column, variance = greater(sums[1] * per_column - mean * mean, 0.0);
    }
    if constexpr (std::is_same_v<Scalar, float>) factor = 1 / __builtin_sqrtf(variance + call.eps);
    else factor = 1 / __builtin_sqrt(variance + call.eps);
    shift = Scalar(-mean) * factor;
  }
};

// Short rows take each pass in groups, so that one row's square root overlaps the work on the next.
constexpr int64_t kMostRowsInGroup = 16;

DX_INLINE int64_t rows_in_group(int64_t width) { return greater(int64_t(1), lesser(kTile / width, kMostRowsInGroup)); }

// The parameters in the type of the arithmetic, and scratch rows. Whatever a call lacks has a neutral row in its place,
// and a result that it does not want goes to a spare row, so that the loops need no branches.
template <class Scalar>
class NormMemory {
 public:
  NormMemory(const AddNormCall& call, bool branch, int64_t workers, int64_t more_rows)
      : group_(rows_in_group(call.width)), workers_(workers),
        rows_(kShared + workers * group_ + more_rows, PanelMemory<Scalar>::pitch_for(call.width + 1)),
        masks_(workers, PanelMemory<float>::pitch_for(RowMasks::room_for(call.width))) {
    weight = widened(0, call.weight, call.width, 1), bias = widened(1, call.bias, call.width, 0);
    zeros = widened(2, {}, call.width, 0);
    if (branch) x_bias = widened(3, call.x_bias, call.width, 0), scale = widened(4, call.scale, call.width, 1);
  }

  Panel<Scalar> spare_rows_of(int64_t worker) const { return rows_.panel.from(kShared + worker * group_); }
  Panel<Scalar> more_rows() const { return spare_rows_of(workers_); }
  float* masks_of(int64_t worker) const { return masks_.panel[worker]; }

  const Scalar *weight, *bias, *zeros, *x_bias = nullptr, *scale = nullptr;

 private:
  static constexpr int kShared = 5;

  __attribute__((noinline)) const Scalar* widened(int row, Columns columns, int64_t width, Scalar neutral) const {
    Scalar* to = rows_.panel[row];
    if (!columns.data) {
      for (int64_t i = 0; i < rows_.panel.pitch; ++i) to[i] = neutral;
      return to;
    }
    with_dtype<Half, BFloat16>(columns.dtype, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_same_v<typename MathFor<T>::Scalar, Scalar>) {
        rows_.panel.pack(row, static_cast<const T*>(columns.data), width, 0);
      }
    });
    for (int64_t i = 0; i < width; ++i) to[i] = to[i] == to[i] ? to[i] : __builtin_nanf("");  // see `with_plain_nan`
    return to;
  }

  const int64_t group_, workers_;
  const PanelMemory<Scalar> rows_;
  const PanelMemory<float> masks_;
};

// Writes to a row of a call whose sum has the type S. Only a float32 sum can hold the NaNs that bfloat16 mistakes.
template <class S, class T, class At, class V>
DX_INLINE void write_beside(At at, T* row, V v) {
  if constexpr (std::is_same_v<T, BFloat16> && std::is_same_v<S, float>) v = with_plain_nan(v);
  at.write(row, v);
}

template <class T>
DX_INLINE const char* bytes_at(const T* elements) {
  return reinterpret_cast<const char*>(elements);
}

// With `Branch`, x has a bias or a scale. Each pass fetches ahead for another, which keeps memory busy throughout.
template <class X, class S, class O, bool Branch>
void forward_rows(const AddNormCall& call, S* all_sums, const NormMemory<typename MathFor<S>::Scalar>& memory,
                  int64_t worker, int64_t begin, int64_t end) {
  using M = MathFor<S>;
  using Scalar = typename M::Scalar;
  const int64_t width = call.width, group = rows_in_group(width);
  const double per_column = 1.0 / width;
  const Scalar gain = call.noise.affine.gain_z;
  const Scalar *weight = memory.weight, *bias = memory.bias, *x_bias = memory.x_bias, *scale = memory.scale;
  const Panel<Scalar> spare = memory.spare_rows_of(worker);
  const int64_t to_next_group = all_sums ? group * width : 0;  // another thread's rows follow the spare ones
  RowMasks masks(call.noise, width, begin * width, end * width, memory.masks_of(worker));
  for (; begin < end; begin += group) {
    const int64_t rows = lesser(group, end - begin);
    O* outs = static_cast<O*>(call.noise.out) + begin * width;
    const auto sum_of = [&](int64_t row) DX_ALWAYS {
      return all_sums ? all_sums + (begin + row) * width : reinterpret_cast<S*>(spare[row]);
    };
    double all_moments[kMostRowsInGroup][2];
    for (int64_t row = 0; row < rows; ++row) {
      const X* x = element_of<X>(call.noise.x, (begin + row) * width);
      const S* residual = element_of<S>(call.other, (begin + row) * width, memory.zeros);
      S* sum = sum_of(row);
      const float* z = masks.next({{bytes_at(x), bytes_at(residual), bytes_at(x)}, sizeof(X)});
      const O* out = outs + row * width;
      add_along_row<M>(width, all_moments[row], [=](auto at, auto& sums) DX_ALWAYS {
        auto v = at.read(x);
        if constexpr (Branch) v = (v + load(x_bias + at.column)) * load(scale + at.column);
        // The norm sees the sum as it is stored, which is what backward will read.
        v = at.write(sum, v * (M::from_floats(z + at.column) * gain) + at.read(residual));
        sums[0] += v, sums[1] += v * v;
        at.prefetch(out, 0);
      });
    }
    // In a loop of its own, since reading a short row straight after it was written would stall.
    Statistics<Scalar> statistics[kMostRowsInGroup];
    for (int64_t row = 0; row < rows; ++row) {
      const S* sum = sum_of(row);
      auto& moments = all_moments[row];
      statistics[row].find(call, per_column, moments, [&](Scalar pivot) DX_ALWAYS {
        add_along_row<M>(width, moments, [=](auto at, auto& sums) DX_ALWAYS {
          const auto deviation = at.inside(at.read(sum) - pivot);
          sums[0] += deviation, sums[1] += deviation * deviation;
        });
      });
    }
    for (int64_t row = 0; row < rows; ++row) {
      along_row<M>(width, [=, norm = statistics[row], sum = sum_of(row), out = outs + row * width](auto at) DX_ALWAYS {
        const auto normalised = (at.read(sum) - norm.pivot) * norm.factor + norm.shift;
        write_beside<S>(at, out, normalised * load(weight + at.column) + load(bias + at.column));
        at.prefetch(sum, to_next_group);
      });
    }
  }
}

// Adds the rows' terms of the parameters' gradients to `columns`: two of them, or with `Branch` all four.
template <class X, class S, class O, bool Branch>
void backward_rows(const AddNormCall& call, const AddNormGradients& to,
                   const NormMemory<typename MathFor<S>::Scalar>& memory, Panel<typename MathFor<S>::Scalar> columns,
                   int64_t worker, int64_t begin, int64_t end) {
  using M = MathFor<S>;
  using Scalar = typename M::Scalar;
  const int64_t width = call.width, group = rows_in_group(width);
  const double per_column = 1.0 / width;
  const Scalar gain = call.noise.affine.gain_z;
  const Scalar *weight = memory.weight, *x_bias = memory.x_bias, *scale = memory.scale;
  Scalar* spare = memory.spare_rows_of(worker)[0];
  const auto add_to = [=](int parameter, int64_t column, auto v) DX_ALWAYS {
    store(columns[parameter] + column, load(columns[parameter] + column) + v);
  };
  RowMasks masks(call.noise, width, begin * width, end * width, memory.masks_of(worker));
  for (; begin < end; begin += group) {
    const int64_t rows = lesser(group, end - begin);
    Statistics<Scalar> statistics[kMostRowsInGroup];
    for (int pass = 0; pass < 2; ++pass) {
      for (int64_t row = 0, first = begin * width; row < rows; ++row, first += width) {
        const O* grad_out = element_of<O>(call.noise.x, first);
        const S* sum = static_cast<const S*>(call.noise.out) + first;
        if (pass == 0) {
          // Taking the statistics again is nearly free, since the gradient needs this pass anyway.
          double moments[4];
          const auto add_up = [&](Scalar pivot) DX_ALWAYS {
            add_along_row<M>(width, moments, [=](auto at, auto& sums) DX_ALWAYS {
              const auto deviation = at.inside(at.read(sum) - pivot);
              const auto grad = at.read(grad_out) * load(weight + at.column);
              sums[0] += deviation, sums[1] += deviation * deviation, sums[2] += grad, sums[3] += grad * deviation;
            });
          };
          Statistics<Scalar>& norm = statistics[row];
          add_up(0);
          norm.find(call, per_column, moments, add_up);
          norm.along_ones = call.rms ? 0 : moments[2] * per_column;
          norm.along_row = (moments[3] * norm.factor + moments[2] * norm.shift) * per_column;
          continue;
        }
        const S* grad_sum = element_of<S>(call.other, first, memory.zeros);
        const X* x = to.x ? static_cast<const X*>(to.x) + first : reinterpret_cast<const X*>(memory.zeros);
        X* for_x = to.for_x ? static_cast<X*>(to.for_x) + first : reinterpret_cast<X*>(spare);
        S* for_residual = to.for_residual ? static_cast<S*>(to.for_residual) + first : reinterpret_cast<S*>(spare);
        const float* z = masks.next({{bytes_at(for_x), bytes_at(for_residual), bytes_at(grad_sum)}, sizeof(X)});
        along_row<M>(width, [=, norm = statistics[row]](auto at) DX_ALWAYS {
          const auto normalised = (at.read(sum) - norm.pivot) * norm.factor + norm.shift;
          auto grad = at.read(grad_out);
          add_to(0, at.column, grad * normalised), add_to(1, at.column, grad);
          grad = grad * load(weight + at.column) - norm.along_ones - normalised * norm.along_row;
          grad = grad * norm.factor + at.read(grad_sum);
          at.write(for_residual, grad);
          grad *= M::from_floats(z + at.column) * gain;
          if constexpr (Branch) {
            add_to(3, at.column, grad * (at.read(x) + load(x_bias + at.column)));
            add_to(2, at.column, grad *= load(scale + at.column));
          }
          write_beside<S>(at, for_x, grad);
          at.prefetch(sum, group * width);
          at.prefetch(grad_out, group * width);
        });
      }
    }
  }
}

// Calls `body` with values of the types X, S and O, and with `branch` as a constant.
template <class Body>
DX_INLINE void with_norm_types(const AddNormCall& call, bool branch, Body body) {
  with_constant<false, true>(branch, [&](auto branch) {
    with_dtype<Half, BFloat16>(call.x_dtype, [&](auto x) {
      if constexpr (sizeof x == 2) {
        if (call.out_dtype != call.x_dtype) return body(x, float{}, float{}, branch);
        if (call.sum_dtype != call.x_dtype) return body(x, float{}, x, branch);
      }
      body(x, x, x, branch);
    });
  });
}

// Up to this many elements, waking the team costs more than it saves.
constexpr int64_t kNormGrain = 8192;

inline void add_norm(const AddNormCall& call, void* sums, int threads) {
  const int64_t size = call.noise.geometry.size, rows = size / call.width;
  const int64_t workers = lesser(lesser(rows, ceil_div(size, kNormGrain)), int64_t(threads));
  with_norm_types(call, call.x_bias.data || call.scale.data, [&](auto x, auto sum, auto out, auto branch) {
    using S = decltype(sum);
    const auto rows_of = forward_rows<decltype(x), S, decltype(out), branch.value>;
    const NormMemory<typename MathFor<S>::Scalar> memory(call, branch, workers, 0);
    parallel_for(workers, workers, threads, [&](int64_t worker, int64_t end) {
      rows_of(call, static_cast<S*>(sums), memory, worker, rows * worker / workers, rows * end / workers);
    });
  });
}

// Adds up each wanted parameter's terms in the order of the slices, each of which has `sums` rows.
template <class Scalar>
void add_slices(Panel<Scalar> slices, int64_t count, int sums, int64_t width, const AddNormGradients& to, int threads) {
  using M = MathFor<Scalar>;
  Scalar* totals = static_cast<Scalar*>(to.for_parameters);
  constexpr int64_t kColumns = 256, kGrain = 1 << 16;
  const int64_t pieces = ceil_div(width, kColumns), workers = ceil_div(count * to.parameters * width, kGrain);
  parallel_for(to.parameters * pieces, workers, threads, [&](int64_t piece, int64_t end) {
    for (; piece < end; ++piece) {
      const int64_t parameter = piece / pieces, first = piece % pieces * kColumns;
      const int64_t columns = lesser(kColumns, width - first);
      Scalar* total = slices[parameter] + first;
      for (int64_t slice = 1; slice < count; ++slice) {
        const Scalar* terms = slices[slice * sums + parameter] + first;
        for (int64_t i = 0; i < columns; i += M::kWidth) store(total + i, load(total + i) + load(terms + i));
      }
      __builtin_memcpy(totals + parameter * width + first, total, columns * sizeof(Scalar));
    }
  });
}

inline void add_norm_backward(const AddNormCall& call, const AddNormGradients& to, int threads) {
  // The rows are cut into slices by the shape alone, so the parameters' gradients are the same on any threads.
  // A slice of many rows makes its own sums cheap beside them.
  constexpr int64_t kRowsInSlice = 32, kLeastSlices = 8, kMostSlices = 256;
  const int64_t size = call.noise.geometry.size, rows = size / call.width;
  const int64_t wanted = lesser(greater(rows / kRowsInSlice, kLeastSlices), kMostSlices);
  const int64_t slices = lesser(lesser(rows, ceil_div(size, kNormGrain)), wanted);
  const int64_t workers = lesser(slices, int64_t(threads));
  with_norm_types(call, call.scale.data || to.parameters > 2, [&](auto x, auto sum, auto out, auto branch) {
    using Scalar = typename MathFor<decltype(sum)>::Scalar;
    const auto rows_of = backward_rows<decltype(x), decltype(sum), decltype(out), branch.value>;
    const int sums = branch ? 4 : 2;
    const NormMemory<Scalar> memory(call, branch, workers, slices * sums);
    parallel_for(workers, workers, threads, [&](int64_t worker, int64_t end) {
      for (int64_t slice = slices * worker / workers; slice < slices * end / workers; ++slice) {
        const Panel<Scalar> columns = memory.more_rows().from(slice * sums);
        columns.clear(sums);
        rows_of(call, to, memory, columns, worker, rows * slice / slices, rows * (slice + 1) / slices);
      }
    });
    add_slices(memory.more_rows(), slices, sums, call.width, to, threads);
  });
}

}  // namespace dx::DX_ISA

#undef DX_ALWAYS
