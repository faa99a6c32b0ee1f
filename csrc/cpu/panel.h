// Scratch rows in the accumulators' type, aligned and padded to whole vectors.
#pragma once

#include <cstdlib>
#include <new>

#include "elements.h"

namespace dx::DX_ISA {

template <class Scalar>
struct Panel {
  Scalar* data;
  int64_t pitch;

  DX_INLINE Scalar* operator[](int64_t row) const { return data + row * pitch; }
  DX_INLINE Panel from(int64_t row) const { return {(*this)[row], pitch}; }
  DX_INLINE void clear(int64_t rows) const { __builtin_memset(data, 0, rows * pitch * sizeof(Scalar)); }

  // Sets a row to `count` values, then `last`, then zeros.
  template <class T>
  DX_INLINE void pack(int64_t row, const T* values, int64_t count, Scalar last) const {
    using M = MathFor<T>;
    Scalar* to = (*this)[row];
    int64_t i = 0;
    for (; i + M::kWidth <= count; i += M::kWidth) store(to + i, load(values + i));
    if (i < count) {
      store(to + i, load_part(values + i, count - i));
      i += M::kWidth;
    }
    for (; i < pitch; i += M::kWidth) store(to + i, typename M::Float{});
    to[count] = last;
  }
};

// Owns a panel's memory. Make it outside parallel regions, which an exception cannot leave.
template <class Scalar>
class PanelMemory {
 public:
  static int64_t pitch_for(int64_t columns) { return ceil_div(columns, 16) * 16; }

  PanelMemory(int64_t rows, int64_t pitch)
      : panel{static_cast<Scalar*>(std::aligned_alloc(64, rows * pitch * sizeof(Scalar))), pitch} {
    if (!panel.data) throw std::bad_alloc();
  }
  PanelMemory(const PanelMemory&) = delete;
  ~PanelMemory() { std::free(panel.data); }

  const Panel<Scalar> panel;
};

}  // namespace dx::DX_ISA
