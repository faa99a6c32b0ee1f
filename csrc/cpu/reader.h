// Reads an input of any strides in pieces of consecutive elements, so that no copy of it goes through memory.
#pragma once

#include "mask.h"

namespace dx::DX_ISA {

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float>    ? Dtype::float32
                           : std::is_same_v<T, double> ? Dtype::float64
                           : std::is_same_v<T, Half>   ? Dtype::float16
                                                       : Dtype::bfloat16;

// Calls `body` with a value of the type that a tensor is stored in. Only float is computed from other types.
template <class T, class Body>
DX_INLINE void with_stored_type(Dtype dtype, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::float16) return body(Half{});
    if (dtype == Dtype::bfloat16) return body(BFloat16{});
  }
  body(T{});
}

// A row is the run of elements along the innermost dimension.
template <class T>
class Reader {
 public:
  // Starts at element `first` of a sample. The input may be absent.
  Reader(const Strided& input, int64_t sample, int64_t first) : input_(input) {
    if (!input.data) return;
    row_start_ = sample * input.sample_stride;
    for (int dim = 0; dim < input.rank; first /= input.sizes[dim++]) {
      index_[dim] = first % input.sizes[dim];
      if (dim) row_start_ += index_[dim] * input.strides[dim];
    }
    reads_in_place_ = input.dtype == kDtypeOf<T> && input.strides[0] == 1 && input.sizes[0] >= kLongRow;
  }

  // How many of the next `most` elements to read at once.
  DX_INLINE int64_t piece_length(int64_t most) const {
    return reads_in_place_ ? lesser(most, input_.sizes[0] - index_[0]) : most;
  }

  // The next `count` elements, valid until the next call.
  DX_INLINE const T* next(int64_t count) {
    if (!reads_in_place_) return gathered(count);
    const T* piece = static_cast<const T*>(input_.data) + row_start_ + index_[0];
    if ((index_[0] += count) == input_.sizes[0]) next_row();
    return piece;
  }

  // Calls `body(row, length)` on each row, or part of one, among the next `count` elements. They must have the type T.
  template <class Body>
  DX_INLINE void each_row(int64_t count, Body body) {
    const T* data = static_cast<const T*>(input_.data);
    each_block(count, [&](int64_t start, int64_t row_stride, int64_t length, int64_t rows) __attribute__((always_inline)) {
      for (int64_t row = 0; row < rows; ++row) body(data + start + row * row_stride, length);
    });
  }

 private:
  // Shorter rows are gathered, since the ragged end of each would cost more than the copy does.
  static constexpr int64_t kLongRow = 256;
  static constexpr int64_t kChunkBytes = 32;

  DX_INLINE void next_row() {
    index_[0] = 0;
    for (int dim = 1; dim < input_.rank; ++dim) {
      row_start_ += input_.strides[dim];
      if (++index_[dim] < input_.sizes[dim]) return;
      row_start_ -= input_.sizes[dim] * input_.strides[dim];
      index_[dim] = 0;
    }
  }

  __attribute__((noinline)) const T* gathered(int64_t count) {
    with_stored_type<T>(input_.dtype, [&](auto stored) {
      using S = decltype(stored);
      if constexpr (std::is_same_v<S, T>) {
        gather(scratch_, count);
      } else {
        alignas(64) S narrow[kTile];
        gather(narrow, count);
        convert(narrow, scratch_, count);
      }
    });
    return scratch_;
  }

  // Calls `body(start, row_stride, length, rows)`. Whole rows that follow each other come in one block.
  template <class Body>
  DX_INLINE void each_block(int64_t count, Body body) {
    const int64_t size = input_.sizes[0];
    while (count) {
      const int64_t length = lesser(size - index_[0], count);
      int64_t rows = 1, row_stride = 0;
      if (length == size && input_.rank > 1) {
        rows = input_.sizes[1] - index_[1];
        if (rows * size > count) rows = count / size;
        row_stride = input_.strides[1];
      }
      body(row_start_ + index_[0] * input_.strides[0], row_stride, length, rows);
      count -= rows * length;
      if (rows > 1) index_[1] += rows - 1, row_start_ += (rows - 1) * row_stride;
      if ((index_[0] += length) == size) next_row();
    }
  }

  template <class S>
  DX_INLINE void gather(S* __restrict to, int64_t count) {
    each_block(count, [&](int64_t start, int64_t row_stride, int64_t length, int64_t rows) __attribute__((always_inline)) {
      copy_rows(static_cast<const S*>(input_.data) + start, input_.strides[0], row_stride, length, rows, to);
      to += rows * length;
    });
  }

  template <class S>
  static DX_INLINE void copy_rows(const S* __restrict from, int64_t stride, int64_t row_stride, int64_t length,
                                  int64_t rows, S* __restrict to) {
    const auto each_row = [&](auto copy) __attribute__((always_inline)) {
      for (int64_t row = 0; row < rows; ++row) copy(from + row * row_stride, to + row * length);
    };
    // Copies of a fixed size, the last overlapping the one before it, so that no byte past a row is touched.
    const auto in_chunks = [&](auto bytes) __attribute__((always_inline)) {
      constexpr int64_t kChunk = greater(int64_t(1), int64_t(bytes.value / sizeof(S)));
      each_row([&](const S* source, S* target) __attribute__((always_inline)) {
        for (int64_t i = 0; i < length - kChunk; i += kChunk) {
          __builtin_memcpy(target + i, source + i, kChunk * sizeof(S));
          asm("");  // or the compiler turns the loop into a call of memcpy
        }
        __builtin_memcpy(target + length - kChunk, source + length - kChunk, kChunk * sizeof(S));
      });
    };
    const int64_t bytes = length * sizeof(S);
    if (stride == 1 && bytes >= kChunkBytes) return in_chunks(std::integral_constant<int64_t, kChunkBytes>{});
    if (stride == 1 && bytes >= 16) return in_chunks(std::integral_constant<int64_t, 16>{});
    if (stride == 1 && bytes >= 8) return in_chunks(std::integral_constant<int64_t, 8>{});
    if (stride == 0) {
      return each_row([&](const S* source, S* target) __attribute__((always_inline)) {
        const S value = *source;
        for (int64_t i = 0; i < length; ++i) target[i] = value;
      });
    }
    // The longer side goes in the inner loop.
    if (length >= rows) {
      return each_row([&](const S* source, S* target) __attribute__((always_inline)) {
        for (int64_t i = 0; i < length; ++i) target[i] = source[i * stride];
      });
    }
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t row = 0; row < rows; ++row) to[row * length + i] = from[row * row_stride + i * stride];
    }
  }

  const Strided& input_;
  bool reads_in_place_ = false;
  int64_t row_start_ = 0, index_[Strided::kMostDimensions];
  alignas(64) T scratch_[kTile];
};

}  // namespace dx::DX_ISA
