// Runs of the random stream, as Philox words or as noise values.
#pragma once

#include "../noise_math.h"
#include "../philox.h"
#include "elements.h"

namespace dx::DX_ISA {

// Blocks computed together: two vectors leave registers for the caller's own work, and four are fastest in a
// loop that does nothing else.
constexpr int kGroupBlocks = 2 * VectorWord::kBlocks;
constexpr int kNoiseBlocks = 4 * VectorWord::kBlocks;

// The 4 * Blocks words from block `first` on. All take the high half of their number from `first`, so those past a
// multiple of 2^32 are wrong. None is if `first` is a multiple of Blocks.
template <int Blocks = kGroupBlocks>
DX_INLINE void philox_group(Key key, uint64_t first, uint32_t* words) {
  constexpr int kInFlight = Blocks / VectorWord::kBlocks;
  using Word = VectorWord::Type;
  Word c[kInFlight][4];
  DX_UNROLL
  for (int n = 0; n < kInFlight; ++n) {
    c[n][0] = Word{} + uint32_t(key.offset);
    c[n][1] = Word{} + uint32_t(key.offset >> 32);
    c[n][2] = VectorWord::block_numbers() + uint32_t(first + n * VectorWord::kBlocks);
    c[n][3] = Word{} + uint32_t(first >> 32);
  }
  philox_rounds<VectorWord>(c, key.seed);
  DX_UNROLL
  for (int n = 0; n < kInFlight; ++n) VectorWord::store(words + 4 * VectorWord::kBlocks * n, c[n]);
}

// Noise is made a group at a time, so buffers are rounded up to a multiple of this.
constexpr int kNoiseAlignment = 8 * kNoiseBlocks;

// Turns the words of `count` elements into noise values.
template <Distribution D>
DX_INLINE void words_to_noise(const uint32_t* words, uint32_t threshold, int64_t count, float* z) {
  if constexpr (D == Distribution::gaussian) {
    for (const float* end = z + count; z < end; z += 4 * kNoiseBlocks, words += 4 * kNoiseBlocks) {
      constexpr int kPairs = 2 * kNoiseBlocks / kLanes;
      F32 even[kPairs], odd[kPairs];
      DX_UNROLL
      for (int n = 0; n < kPairs; ++n) {
        const U32 a = load_as<U32>(words + 2 * n * kLanes), b = load_as<U32>(words + (2 * n + 1) * kLanes);
        gaussian_pair<FloatMath>(shuffle<evens>(a, b), shuffle<odds>(a, b), even[n], odd[n]);
      }
      DX_UNROLL
      for (int n = 0; n < kPairs; ++n) {
        store_as(z + 2 * n * kLanes, shuffle<zip_low>(U32(even[n]), U32(odd[n])));
        store_as(z + (2 * n + 1) * kLanes, shuffle<zip_high>(U32(even[n]), U32(odd[n])));
      }
    }
  } else {
#pragma GCC unroll 4
    for (const float* end = z + count; z < end; z += kLanes, words += kLanes / 2) {
      const U32 draws = load_draws(words);
      if constexpr (D == Distribution::uniform) store(z, uniform<FloatMath>(draws));
      else store(z, draws >= threshold ? F32{} + 1.0f : F32{});
    }
  }
}

// Writes noise values [first, first + count) to z, where `first` starts a block and the blocks do not pass a multiple
// of 2^32. `each_group(done, size)` runs between groups, for prefetching.
// Philox and what follows it are separate loops, each short enough for the processor to overlap its turns.
template <Distribution D, class EachGroup>
DX_INLINE void fill_noise(Key key, uint32_t threshold, int64_t first, int64_t count, float* z, EachGroup each_group) {
  constexpr int kPerBlock = kElementsPerBlock<D>, kGroup = kPerBlock * kNoiseBlocks;
  constexpr int64_t kBatch = 1024;
  alignas(64) uint32_t words[kBatch * 4 / kPerBlock];
  if (D != Distribution::gaussian && count <= kPerBlock * VectorWord::kBlocks) {  // as for a few channels
    philox_group<VectorWord::kBlocks>(key, uint64_t(first) / kPerBlock, words);
    return words_to_noise<D>(words, threshold, count, z);
  }
  for (int64_t done = 0; done < count; done += kBatch) {
    const int64_t batch = lesser(kBatch, count - done);
    for (int64_t i = 0; i < batch; i += kGroup) {
      each_group(done + i, kGroup);
      philox_group<kNoiseBlocks>(key, uint64_t(first + done + i) / kPerBlock, words + uint64_t(i) * 4 / kPerBlock);
    }
    words_to_noise<D>(words, threshold, batch, z + done);
  }
}

}  // namespace dx::DX_ISA
