// Products of small matrices that are already in the cache, and the transposition that prepares them.
#pragma once

#include "../noise_call.h"
#include "panel.h"

namespace dx::DX_ISA {

// The left factor of a product. Its elements are read one at a time, so it may as well be a transposed panel.
template <class Scalar>
struct Left {
  const Scalar* data;
  int64_t row_stride, column_stride;
};

template <class Scalar>
DX_INLINE Left<Scalar> as_is(Panel<Scalar> panel) {
  return {panel.data, panel.pitch, 1};
}

template <class Scalar>
DX_INLINE Left<Scalar> transposed(Panel<Scalar> panel) {
  return {panel.data, 1, panel.pitch};
}

// A patch of the result is summed in registers, as many as leave room for the factors.
#if defined(DX_AVX512)
constexpr int kPatchRows = 6, kPatchVectors = 4;
#elif defined(DX_NEON)
constexpr int kPatchRows = 4, kPatchVectors = 4;  // GCC holds a register for each row's factor, and spills with six
#else
constexpr int kPatchRows = 6, kPatchVectors = 2;
#endif

template <int Rows, int Vectors, class Scalar>
DX_INLINE void multiply_patch(Left<Scalar> a, Panel<Scalar> b, Panel<Scalar> c, int64_t depth, bool add) {
  using M = MathFor<Scalar>;
  typename M::Float sums[Rows][Vectors] = {};
#pragma GCC unroll 2
  for (; depth; --depth, a.data += a.column_stride, b.data += b.pitch) {
    DX_UNROLL
    for (int row = 0; row < Rows; ++row) {
      DX_UNROLL
      for (int n = 0; n < Vectors; ++n) sums[row][n] += load(b.data + n * M::kWidth) * a.data[row * a.row_stride];
    }
  }
  DX_UNROLL
  for (int row = 0; row < Rows; ++row) {
    DX_UNROLL
    for (int n = 0; n < Vectors; ++n) {
      Scalar* to = c[row] + n * M::kWidth;
      store(to, add ? sums[row][n] + load(to) : sums[row][n]);
    }
  }
}

// One strip of columns, whose part of b stays in the first-level cache while the rows of a pass by.
template <int Vectors, class Scalar>
__attribute__((noinline)) void multiply_strip(Left<Scalar> a, Panel<Scalar> b, Panel<Scalar> c, int64_t rows,
                                              int64_t depth, bool add) {
  const auto patches = [&](auto size) __attribute__((always_inline)) {
    for (; rows >= size; rows -= size, a.data += size * a.row_stride, c = c.from(size)) {
      multiply_patch<size, Vectors>(a, b, c, depth, add);
    }
  };
  patches(std::integral_constant<int, kPatchRows>{});
  if constexpr (kPatchRows > 4) patches(std::integral_constant<int, 4>{});
  patches(std::integral_constant<int, 2>{});
  patches(std::integral_constant<int, 1>{});
}

// c = a b, or c += a b, where a is rows x depth. The columns are rounded up to whole vectors.
template <class Scalar>
__attribute__((noinline)) void multiply(Left<Scalar> a, Panel<Scalar> b, Panel<Scalar> c, int64_t rows, int64_t columns,
                                        int64_t depth, bool add) {
  constexpr int kWidth = MathFor<Scalar>::kWidth, kStrip = kPatchVectors * kWidth;
  for (; columns > 0; columns -= kStrip, b.data += kStrip, c.data += kStrip) {
    const int vectors = int(lesser(ceil_div(columns, kWidth), int64_t(kPatchVectors)));
    with_constant<1, 2, 3, 4>(vectors, [&](auto count) {
      if constexpr (count <= kPatchVectors) multiply_strip<count>(a, b, c, rows, depth, add);
    });
  }
}

// Picks that exchange the odd runs of `Run` lanes in one vector with the even runs in another.
template <int Run>
constexpr int even_runs(int lane) {
  return lane & Run ? lane - Run + kLanes : lane;
}

template <int Run>
constexpr int odd_runs(int lane) {
  return even_runs<Run>(lane) + Run;
}

// Transposes a square of vectors by exchanging its off-diagonal quarters, then those of each quarter, and so on.
template <int Size, int Apart = Size / 2>
DX_INLINE void transpose_square(U32 (&rows)[Size]) {
  constexpr int kRun = Apart * kLanes / Size;
  DX_UNROLL
  for (int row = 0; row < Size; ++row) {
    if (row & Apart) continue;
    const U32 upper = rows[row], lower = rows[row + Apart];
    rows[row] = shuffle<even_runs<kRun>>(upper, lower);
    rows[row + Apart] = shuffle<odd_runs<kRun>>(upper, lower);
  }
  if constexpr (Apart > 1) transpose_square<Size, Apart / 2>(rows);
}

// Both sizes are rounded up to whole vectors.
template <class Scalar>
__attribute__((noinline)) void transpose(Panel<Scalar> from, Panel<Scalar> to, int64_t rows, int64_t columns) {
  constexpr int kWidth = MathFor<Scalar>::kWidth;
  for (int64_t row = 0; row < rows; row += kWidth) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      U32 square[kWidth];
      DX_UNROLL
      for (int n = 0; n < kWidth; ++n) square[n] = load_as<U32>(from[row + n] + column);
      transpose_square(square);
      DX_UNROLL
      for (int n = 0; n < kWidth; ++n) store_as(to[column + n] + row, square[n]);
    }
  }
}

}  // namespace dx::DX_ISA
