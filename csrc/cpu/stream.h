// Runs of the random stream, as Philox words or as noise values.
#pragma once

#include "../noise_math.h"
#include "../philox.h"
#include "elements.h"

namespace dx::DX_ISA {

// Philox vectors in flight: as many as the register file holds.
constexpr int kInFlight = 2;
constexpr int kGroupBlocks = kInFlight * VectorWord::kBlocks;

// The 4 * kGroupBlocks words from block `first` on. `first` is a multiple of kGroupBlocks, so the blocks
// share the high half of their number.
DX_INLINE void philox_group(Key key, uint64_t first, uint32_t* words) {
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

// Noise is made a group at a time, so runs start at multiples of this and buffers are rounded up to it.
constexpr int kNoiseAlignment = 8 * kGroupBlocks;

// Writes noise values [first, first + count) to z. `each_group(done)` runs between groups, for prefetching.
template <Distribution D, class EachGroup>
DX_INLINE void fill_noise(Key key, uint32_t threshold, int64_t first, int64_t count, float* z, EachGroup each_group) {
  constexpr int kGroup = kElementsPerBlock<D> * kGroupBlocks;
  for (int64_t done = 0; done < count; done += kGroup, z += kGroup) {
    each_group(done, kGroup);
    alignas(64) uint32_t words[4 * kGroupBlocks];
    philox_group(key, uint64_t(first + done) / kElementsPerBlock<D>, words);
    if constexpr (D == Distribution::gaussian) {
      DX_UNROLL
      for (int i = 0; i < kGroup; i += 2 * kLanes) {
        const U32 a = load_as<U32>(words + i), b = load_as<U32>(words + i + kLanes);
        F32 even, odd;
        gaussian_pair<FloatMath>(shuffle<evens>(a, b), shuffle<odds>(a, b), even, odd);
        store_as(z + i, shuffle<zip_low>(U32(even), U32(odd)));
        store_as(z + i + kLanes, shuffle<zip_high>(U32(even), U32(odd)));
      }
    } else {
      DX_UNROLL
      for (int i = 0; i < kGroup; i += kLanes) {
        const U32 draws = load_draws(words + i / 2);
        if constexpr (D == Distribution::uniform) store(z + i, uniform<FloatMath>(draws));
        else store(z + i, draws >= threshold ? F32{} + 1.0f : F32{});
      }
    }
  }
}

}  // namespace dx::DX_ISA
