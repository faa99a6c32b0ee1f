// For kernels that work a row at a time: where rows lie, their masks, and loops along them.
#pragma once

#include "mask.h"

namespace dx::DX_ISA {

// The element with this number in an input's order, or `otherwise` if the input is absent.
template <class T>
DX_INLINE const T* element_of(const Strided& input, int64_t index, const void* otherwise = nullptr) {
  if (!input.data) return static_cast<const T*>(otherwise);
  const T* at = static_cast<const T*>(input.data);
  for (int dim = 0; dim + 1 < input.rank; index /= input.sizes[dim++]) {
    at += index % input.sizes[dim] * input.strides[dim];
  }
  return at + index * input.strides[input.rank - 1];
}

// The noise values of elements [begin, end) of a call with one sample, a row at a time.
class RowMasks {
 public:
  static int64_t room_for(int64_t width) { return width + kTile + 2 * kNoiseAlignment; }

  RowMasks(const NoiseCall& call, int64_t width, int64_t begin, int64_t end, float* room)
      : call_(call), key_(call.keys.of_sample(0)), width_(width), end_(end), room_(room),
        drawn_(begin - begin % kNoiseAlignment), used_(begin % kNoiseAlignment), broadcast_(call, key_, begin, end) {
    if (!call.threshold) {  // nothing is dropped
      for (int64_t i = 0; i < width; i += kLanes) store(room + i, F32{} + 1.0f);
    }
  }

  // The next row's values, followed by anything. `prefetch` is memory that starts with this row.
  DX_INLINE const float* next(const Prefetch& prefetch) {
    if (!call_.threshold) return room_;
    if (used_ + width_ > held_) draw(prefetch);
    used_ += width_;
    return room_ + used_ - width_;
  }

 private:
  __attribute__((noinline)) void draw(const Prefetch& prefetch) {
    if (call_.geometry.repeat > 1) {
      for (int64_t done = 0; done < width_; done += kTile) broadcast_.next(room_ + done, lesser(kTile, width_ - done));
      used_ = 0, held_ = width_;
      return;
    }
    // The stream is drawn in whole groups, so the last draw may have left the start of this row.
    if (held_) {
      __builtin_memmove(room_, room_ + used_, (held_ - used_) * sizeof(float));
      held_ -= used_, used_ = 0;
    }
    const int64_t wanted = greater(used_ + width_ - held_, kTile / 2);
    const int64_t count = lesser(ceil_div(wanted, kNoiseAlignment) * kNoiseAlignment, end_ - drawn_);
    fill(call_, key_, drawn_, count, room_ + held_, prefetch);
    drawn_ += count, held_ += count;
  }

  const NoiseCall& call_;
  const Key key_;
  const int64_t width_, end_;
  float* const room_;
  int64_t drawn_, used_, held_ = 0;
  BroadcastMask broadcast_;
};

// The place of one vector in a row. Past the row's end, it reads zeros and writes nothing.
template <bool Whole>
struct Place {
  int64_t column, count;

  template <class T>
  DX_INLINE auto read(const T* row) const {
    if constexpr (Whole) return load(row + column);
    else return load_part(row + column, count);
  }

  // Returns what a read will find.
  template <class T, class V>
  DX_INLINE V write(T* row, V v) const {
    if constexpr (!Whole) return inside(store_part(row + column, v, count));
    store(row + column, v);
    return sizeof(T) > 2 ? v : read(row);
  }

  // The element `ahead` of this place, which need not exist.
  template <class T>
  DX_INLINE void prefetch(const T* row, int64_t ahead) const {
    __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(row) + (column + ahead) * sizeof(T)));
  }

  // `v` with zeros past the row's end.
  template <class V>
  DX_INLINE V inside(V v) const {
    if constexpr (!Whole) {
      V lanes{};
      DX_UNROLL
      for (int lane = 0; lane < int(sizeof v / sizeof v[0]); ++lane) lanes[lane] = lane;
      return lanes < float(count) ? v : V{};
    }
    return v;
  }
};

template <class M, class Body>
DX_INLINE void along_row(int64_t width, Body body) {
  int64_t column = 0;
#pragma GCC unroll 2
  for (; column + M::kWidth <= width; column += M::kWidth) body(Place<true>{column, M::kWidth});
  if (column < width) body(Place<false>{column, width - column});
}

// Calls `body(place, sums)` along a row, and sets `totals` to what it has added to each of the vectors `sums`.
template <class M, int Sums, class Body>
DX_INLINE void add_along_row(int64_t width, double (&totals)[Sums], Body body) {
  // Several chains of additions overlap, and short chains keep float32 accurate at any width.
  constexpr int kChains = Sums > 2 ? 2 : 4;
  constexpr int64_t kStep = kChains * M::kWidth, kSpan = 128 * kStep;
  for (double& total : totals) total = 0;
  for (int64_t column = 0; column < width;) {
    const int64_t end = lesser(width, column + kSpan);
    typename M::Float sums[kChains][Sums] = {};
    for (; column + kStep <= end; column += kStep) {
      DX_UNROLL
      for (int n = 0; n < kChains; ++n) body(Place<true>{column + n * M::kWidth, M::kWidth}, sums[n]);
    }
    for (; column + M::kWidth <= end; column += M::kWidth) body(Place<true>{column, M::kWidth}, sums[0]);
    if (column < end) body(Place<false>{column, end - column}, sums[1]);
    column = end;
    DX_UNROLL
    for (int sum = 0; sum < Sums; ++sum) {
      DX_UNROLL
      for (int n = 1; n < kChains; ++n) sums[0][sum] += sums[n][sum];
      totals[sum] += sum_of_lanes<typename M::Scalar>(sums[0][sum]);
    }
  }
}

}  // namespace dx::DX_ISA
