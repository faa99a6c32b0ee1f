// The noise value of each element of a sample, a tile at a time, for full and broadcast masks.
#pragma once

#include "../noise_call.h"
#include "stream.h"

namespace dx::DX_ISA {

// Elements in a tile: few enough that memory traffic for one overlaps the arithmetic of the next.
constexpr int64_t kTile = 1024;
static_assert(kTile % kNoiseAlignment == 0);

// Memory that the caller will need after a fill, fetched while Philox keeps the arithmetic units busy.
struct Prefetch {
  const char* streams[3];
  int element_size;

  DX_INLINE void operator()(int64_t first, int count) const {
    for (int64_t byte = first * element_size; byte < (first + count) * element_size; byte += 64) {
      DX_UNROLL
      for (const char* stream : streams) __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(stream) + byte));
    }
  }
};

// Out of line, so that one copy serves every element type.
DX_INTERLEAVED __attribute__((noinline)) inline void fill_run(const NoiseCall& call, Key key, int64_t first,
                                                              int64_t count, float* z, const Prefetch prefetch) {
  with_distribution(call.distribution, [&](auto distribution) __attribute__((always_inline)) {
    fill_noise<distribution.value>(key, call.threshold, first, count, z, prefetch);
  });
}

// A window's values come in runs that start anywhere in the stream.
__attribute__((noinline)) inline void fill_window(const NoiseCall& call, Key key, int64_t first, int64_t count,
                                                  float* z) {
  constexpr int64_t kSameHighHalf = int64_t(1) << 34;  // values, at four or eight to a block
  alignas(64) float drawn[kTile + kNoiseAlignment];
  for (int64_t run; count; first += run, z += run, count -= run) {
    int64_t start = call.window.first + first;
    run = lesser(count, kTile);
    for (const Window::Cut& cut : call.window.cuts) {
      if (!cut.skip) continue;
      start += first / cut.span * cut.skip;
      run = lesser(run, cut.span - first % cut.span);
    }
    run = lesser(run, kSameHighHalf - start % kSameHighHalf);
    const int64_t early = start % 8;
    fill_run(call, key, start - early, early + run, drawn, {});
    __builtin_memcpy(z, drawn + early, run * sizeof(float));
  }
}

// Writes values [first, first + count) of the call's mask to z. `first` is a multiple of kNoiseAlignment.
DX_INLINE void fill(const NoiseCall& call, Key key, int64_t first, int64_t count, float* z, const Prefetch prefetch) {
  if (call.window.given) fill_window(call, key, first, count, z);
  else fill_run(call, key, first, count, z, prefetch);
}

// Walks elements [begin, end) of a sample whose mask is broadcast. Each noise value is drawn once and kept
// in a buffer for as long as it repeats.
class BroadcastMask {
 public:
  BroadcastMask(const NoiseCall& call, Key key, int64_t begin, int64_t end)
      : call_(call), key_(key), repeat_(call.geometry.repeat), inner_(call.geometry.inner) {
    row_ = begin / (repeat_ * inner_) * inner_;
    repeats_done_ = begin / inner_ % repeat_;
    column_ = begin % inner_;
    last_ = ceil_div(end, repeat_ * inner_) * inner_;
  }

  // The next `count` values. Up to 4 * kLanes more floats may be written after them.
  __attribute__((noinline)) void next(float* z, int64_t count) {
    if (inner_ == 1) next_runs(z, count);
    else next_rows(z, z + count);
  }

  // Skips what is left of the elements that share the current row of values.
  DX_INLINE void finish_row() {
    if (repeats_done_ || column_) row_ += inner_;
    repeats_done_ = column_ = 0;
  }

  static constexpr int64_t kMostValues = 16384;

  // Values [first, first + count) of the mask itself, valid until the next call.
  DX_INLINE const float* values(int64_t first, int64_t count) {
    if (__builtin_expect(first < buffer_begin_ || first + count > buffer_end_, 0)) {
      buffer_begin_ = first / kNoiseAlignment * kNoiseAlignment;
      buffer_end_ = lesser(buffer_begin_ + kBuffered, last_);
      fill(call_, key_, buffer_begin_, buffer_end_ - buffer_begin_, buffer_, {});
    }
    return buffer_ + (first - buffer_begin_);
  }

 private:
  static constexpr int64_t kBuffered = kMostValues + kNoiseAlignment;
  static constexpr int64_t kShortRow = 32;

  // NCHW: one value for a run of elements.
  DX_INLINE void next_runs(float* z, int64_t count) {
    const int64_t repeat = repeat_, rows = ceil_div(repeats_done_ + count, repeat);
    const float* value = values(row_, rows);
    for (int64_t begin = 0, end = repeat - repeats_done_; begin < count; begin = end, end += repeat) {
      const F32 same = *value++ - F32{};
      store(z + begin, same);
      for (int64_t i = begin + kLanes; i < lesser(end, count); i += 3 * kLanes) {
        DX_UNROLL
        for (int j = 0; j < 3; ++j) store(z + i + j * kLanes, same);
      }
    }
    row_ += (repeats_done_ + count) / repeat;
    repeats_done_ = (repeats_done_ + count) % repeat;
  }

  // channels_last: a row of values, again and again.
  DX_INLINE void next_rows(float* z, const float* end) {
    for (int64_t run; z < end; z += run) {
      run = lesser(inner_ - column_, end - z);
      const float* row = values(row_ + column_, run);
      for (int64_t i = 0; i < run; i += 2 * kLanes) {
        store(z + i, load(row + i));
        store(z + i + kLanes, load(row + i + kLanes));
      }
      if ((column_ += run) < inner_) continue;
      column_ = 0;
      if (run == inner_ && inner_ < kShortRow && repeat_ >= kShortRow) {
        const int64_t rows = lesser(repeat_ - repeats_done_, (end - z) / inner_);
        run = rows * inner_;
        repeat_start(z, inner_, run);
        repeats_done_ += rows - 1;
      }
      if (++repeats_done_ < repeat_) continue;
      repeats_done_ = 0;
      row_ += inner_;
    }
  }

  const NoiseCall& call_;
  const Key key_;
  const int64_t repeat_, inner_;
  int64_t row_, repeats_done_, column_;  // row_ is the index of the current row's first noise value
  int64_t last_, buffer_begin_ = 0, buffer_end_ = 0;
  alignas(64) float buffer_[kBuffered + 2 * kLanes];
};

}  // namespace dx::DX_ISA
