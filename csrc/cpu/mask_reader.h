// Reads consecutive rows of a Bernoulli mask, drawing the words that come next while the caller uses these.
#pragma once

#include "stream.h"

namespace dx::DX_ISA {

// Out of line, for the calls outside inner loops.
__attribute__((noinline)) inline void draw_group(Key key, uint64_t first, uint32_t* words) {
  philox_group(key, first, words);
}

// Rows start at any block and Philox runs on aligned groups, so the words pass through a window of two groups.
template <class Scalar>
class MaskReader {
 public:
  DX_INLINE MaskReader(Key key, uint32_t threshold, uint64_t first_block)
      : key_(key), threshold_(threshold), next_(first_block / kGroupBlocks * kGroupBlocks) {
    place_ = first_block - next_;
    draw_group(key_, next_, window_);
    draw_group(key_, next_ += kGroupBlocks, window_ + kGroupWords);
  }

  // Calls `body(column, z)` for each vector of the next `blocks` blocks, where z is 1 if kept and else 0.
  // The last vector may reach past them.
  template <class Body>
  DX_INLINE void read(int64_t blocks, Body body) {
    int64_t column = 0;
    for (; blocks >= kGroupBlocks; blocks -= kGroupBlocks, column += 8 * kGroupBlocks) {
      DX_UNROLL
      for (int i = 0; i < 8 * kGroupBlocks; i += kLanes) apply(i, column, body);
      slide();
    }
    for (int i = 0; i < 8 * blocks; i += kLanes) apply(i, column, body);
    if ((place_ += blocks) >= kGroupBlocks) {
      place_ -= kGroupBlocks;
      slide();
    }
  }

 private:
  using M = MathFor<Scalar>;
  static constexpr int kGroupWords = 4 * kGroupBlocks;

  template <class Body>
  DX_INLINE void apply(int i, int64_t column, Body body) const {
    float z[kLanes];
    store(z, load_draws(window_ + 4 * place_ + i / 2) >= threshold_ ? F32{} + 1.0f : F32{});
    DX_UNROLL
    for (int lane = 0; lane < kLanes; lane += M::kWidth) body(column + i + lane, M::from_floats(z + lane));
  }

  DX_INLINE void slide() {
    DX_UNROLL
    for (int i = 0; i < kGroupWords; i += kLanes) store_as(window_ + i, load_as<U32>(window_ + kGroupWords + i));
    philox_group(key_, next_ += kGroupBlocks, window_ + kGroupWords);
  }

  const Key key_;
  const uint32_t threshold_;
  uint64_t next_;  // the first block of the window's second group
  int64_t place_;  // of the next block to read, in the first group
  alignas(64) uint32_t window_[2 * kGroupWords];
};

}  // namespace dx::DX_ISA
