// Moves rows between the attention kernels' tensors, of any dtype and strides, and their scratch panels.
// Only this file depends on the dtype, so the rest is compiled just twice: for float and for double.
#pragma once

#include "../attention_call.h"
#include "matmul.h"

namespace dx::DX_ISA {

// Calls `body` with a value of the element type, among those that are summed as `Scalar`.
template <class Scalar, class Body>
DX_INLINE void with_element(Dtype dtype, Body body) {
  with_dtype<Half, BFloat16>(dtype, [&](auto element) __attribute__((always_inline)) {
    if constexpr (std::is_same_v<typename MathFor<decltype(element)>::Scalar, Scalar>) body(element);
  });
}

// Up to a vector of elements that are `stride` bytes apart, and then zeros.
template <class T>
DX_INLINE auto load_apart(const char* from, int64_t stride, int64_t count) {
  T gathered[MathFor<T>::kWidth] = {};
  for (int64_t i = 0; i < lesser(count, int64_t(MathFor<T>::kWidth)); ++i) gathered[i] = load_as<T>(from + i * stride);
  return load(gathered);
}

// Rows are often a page apart, where the processor does not fetch ahead by itself.
DX_INLINE void prefetch_later_row(const void* row, const Matrix& matrix, int64_t bytes) {
  const uintptr_t start = uintptr_t(row) + 8 * matrix.row_stride;
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(reinterpret_cast<const char*>(start + byte));
}

// Copies `rows` rows from `first` on, times `factor`, and fills up the last vector of each with zeros.
template <class Scalar>
__attribute__((noinline)) void read_rows(const Matrix from, int64_t first, int64_t rows, int64_t columns,
                                         Panel<Scalar> to, Scalar factor = 1) {
  constexpr int kWidth = MathFor<Scalar>::kWidth;
  with_element<Scalar>(from.dtype, [&](auto element) __attribute__((always_inline)) {
    using T = decltype(element);
    for (int64_t row = 0; row < rows; ++row) {
      if (from.column_stride == sizeof(T) && columns >= kWidth) {
        const T* values = reinterpret_cast<const T*>(from.at(first + row));
        prefetch_later_row(values, from, columns * sizeof(T));
        int64_t i = 0;
        for (; i + kWidth <= columns; i += kWidth) store(to[row] + i, load(values + i) * factor);
        if (i == columns) continue;
        // The last elements are read with some of those before them, so that nothing past the row is touched.
        store(to[row] + i, typename MathFor<Scalar>::Float{});
        store(to[row] + columns - kWidth, load(values + columns - kWidth) * factor);
      } else {
        for (int64_t i = 0; i < columns; i += kWidth) {
          store(to[row] + i, load_apart<T>(from.at(first + row, i), from.column_stride, columns - i) * factor);
        }
      }
    }
  });
}

// The same rows as columns. They pass through `strip`, which has a vector's width of rows.
template <class Scalar>
void read_columns(const Matrix& from, int64_t first, int64_t rows, int64_t columns, Panel<Scalar> to,
                  Panel<Scalar> strip) {
  constexpr int64_t kWidth = MathFor<Scalar>::kWidth;
  for (int64_t row = 0; row < rows; row += kWidth) {
    if (rows - row < kWidth) strip.from(rows - row).clear(kWidth - (rows - row));
    read_rows(from, first + row, lesser(kWidth, rows - row), columns, strip);
    transpose(strip, {to.data + row, to.pitch}, kWidth, columns);
  }
}

// Rounds a panel's rows into a result, whose rows are contiguous. Each is multiplied by its factor, if any are given.
template <class Scalar>
__attribute__((noinline)) void write_rows(Panel<Scalar> from, int64_t rows, int64_t columns, const Matrix to,
                                          int64_t first, const Scalar* factors = nullptr) {
  constexpr int kWidth = MathFor<Scalar>::kWidth;
  with_element<Scalar>(to.dtype, [&](auto element) __attribute__((always_inline)) {
    using T = decltype(element);
    for (int64_t row = 0; row < rows; ++row) {
      T* values = reinterpret_cast<T*>(to.at(first + row));
      prefetch_later_row(values, to, columns * sizeof(T));
      const Scalar factor = factors ? factors[row] : 1;
      const auto vector = [&](int64_t i) __attribute__((always_inline)) {
        if constexpr (std::is_same_v<T, BFloat16>) return with_plain_nan(load(from[row] + i) * factor);
        else return load(from[row] + i) * factor;
      };
      int64_t i = 0;
      for (; i + 2 * kWidth <= columns; i += 2 * kWidth) store_two(values + i, vector(i), vector(i + kWidth));
      if (columns < kWidth) {
        store_part(values, vector(0), columns);
        continue;
      }
      for (; i < columns; i += kWidth) store(values + lesser(i, columns - kWidth), vector(lesser(i, columns - kWidth)));
    }
  });
}

// A result that is the sum of several panels, added at different times and rounded once at the end.
// A 16-bit result holds the high halves of its own float32 sums until then, and `low_halves` holds the rest.
template <class Scalar>
struct RunningSum {
  Matrix result;
  Panel<uint16_t> low_halves;

  // Adds `terms` to the rows from `first` on. It overwrites `terms`.
  __attribute__((noinline)) void add(Panel<Scalar> terms, int64_t first, int64_t rows, int64_t columns, bool starts,
                                     bool ends) const {
    const bool is_split = result.dtype == Dtype::float16 || result.dtype == Dtype::bfloat16;
    for (int64_t row = 0; row < rows; ++row) {
      Scalar* __restrict sums = terms[row];
      if (!is_split) {
        const Scalar* __restrict earlier = reinterpret_cast<Scalar*>(result.at(first + row));
        for (int64_t i = 0; i < columns && !starts; ++i) sums[i] += earlier[i];
      } else if constexpr (std::is_same_v<Scalar, float>) {
        if (starts && ends) break;
        uint16_t* __restrict high = reinterpret_cast<uint16_t*>(result.at(first + row));
        uint16_t* __restrict low = low_halves[first + row];
        for (int64_t i = 0; i < columns && !starts; ++i) sums[i] += bit_cast<float>(uint32_t(high[i]) << 16 | low[i]);
        for (int64_t i = 0; i < columns && !ends; ++i) {
          high[i] = uint16_t(bit_cast<uint32_t>(sums[i]) >> 16);
          low[i] = uint16_t(bit_cast<uint32_t>(sums[i]));
        }
      }
    }
    if (ends || !is_split) write_rows(terms, rows, columns, result, first);
  }
};

// Calls `body` with a value of the type of the mask's elements. A float32 mask goes with every dtype.
template <class Scalar, class Body>
DX_INLINE void with_mask_element(const Matrix& mask, bool is_boolean, Body body) {
  if (is_boolean) body(uint8_t{});
  else if (std::is_same_v<Scalar, double> && mask.dtype == Dtype::float32) body(float{});
  else with_element<Scalar>(mask.dtype, body);
}

// The mask's value for a key that a query must not see.
template <class T>
DX_INLINE T hiding_value() {
  if constexpr (std::is_same_v<T, uint8_t>) return 0;
  else if constexpr (std::is_same_v<T, Half>) return {0xFC00};
  else if constexpr (std::is_same_v<T, BFloat16>) return {0xFF80};
  else return -T(__builtin_inf());
}

// How many of `count` values of a mask are left once the hiding ones at the end are cut off.
template <class T>
DX_INLINE int64_t without_hidden_end(const char* values, int64_t stride, int64_t count) {
  constexpr int kRun = 32 / sizeof(T);
  T hiding[kRun];
  for (T& value : hiding) value = hiding_value<T>();
  if (stride == sizeof(T)) {
    while (count >= kRun && !__builtin_memcmp(values + (count - kRun) * stride, hiding, sizeof hiding)) count -= kRun;
  }
  while (count && !__builtin_memcmp(values + (count - 1) * stride, hiding, sizeof(T))) --count;
  return count;
}

// Adds `count` values of a mask to scores. A boolean mask stands for 0 and minus infinity.
template <class T, class Scalar>
DX_INLINE void add_mask(const char* __restrict values, int64_t stride, int64_t count, Scalar* __restrict scores) {
  constexpr int kWidth = MathFor<Scalar>::kWidth;
  if constexpr (std::is_same_v<T, uint8_t>) {
    const Scalar hiding = hiding_value<Scalar>();
    if (stride == 1) {
      for (int64_t i = 0; i < count; ++i) scores[i] += values[i] ? Scalar(0) : hiding;
    } else {
      for (int64_t i = 0; i < count; ++i) scores[i] += values[i * stride] ? Scalar(0) : hiding;
    }
  } else if constexpr (MathFor<T>::kWidth != kWidth) {
    for (int64_t i = 0; i < count; ++i) scores[i] += load_as<T>(values + i * stride);
  } else {
    int64_t i = 0;
    for (; stride == sizeof(T) && i + kWidth <= count; i += kWidth) {
      store(scores + i, load(scores + i) + load(reinterpret_cast<const T*>(values) + i));
    }
    for (; i < count; i += kWidth) {
      store(scores + i, load(scores + i) + load_apart<T>(values + i * stride, stride, count - i));
    }
  }
}

}  // namespace dx::DX_ISA
