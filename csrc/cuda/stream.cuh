// One thread's piece of the random stream.
#pragma once

#include "../noise_math.h"
#include "../philox.h"
#include "elements.cuh"

namespace dx::cuda {

// A Bernoulli value stays a predicate, so that it selects a gain where the others multiply.
template <Distribution D>
using NoiseValue = std::conditional_t<D == Distribution::bernoulli, bool, float>;

// Word `first + i` of a block, where `first` is a multiple of N. Selects keep the block in registers.
template <int N>
DX_INLINE uint32_t word_at(const Block& block, uint32_t first, int i) {
  const uint32_t* w = block.word;
  if constexpr (N == 4) return w[i];
  else if constexpr (N == 2) return first & 2 ? w[2 + i] : w[i];
  else return first & 2 ? (first & 1 ? w[3] : w[2]) : (first & 1 ? w[1] : w[0]);
}

// Noise values [first, first + V), where `first` is a multiple of V.
template <Distribution D, int V>
DX_INLINE void draw_noise(Key key, uint32_t threshold, uint64_t first, NoiseValue<D>* z) {
  constexpr int kPerBlock = kElementsPerBlock<D>;
  if constexpr (V > kPerBlock) {
    draw_noise<D, V / 2>(key, threshold, first, z);
    draw_noise<D, V / 2>(key, threshold, first + V / 2, z + V / 2);
  } else {
    const Block block = philox_block(key, first / kPerBlock);
    const uint32_t place = uint32_t(first) % kPerBlock;
    constexpr int kPairs = (V + 1) / 2;
    DX_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const bool second_only = V == 1 && place % 2;
      if constexpr (D == Distribution::gaussian) {
        float even, odd;
        gaussian_pair<FloatMath>(word_at<2 * kPairs>(block, place, 2 * pair),
                                 word_at<2 * kPairs>(block, place, 2 * pair + 1), even, odd);
        z[2 * pair] = second_only ? odd : even;
        if constexpr (V > 1) z[2 * pair + 1] = odd;
      } else {
        const uint32_t word = word_at<kPairs>(block, place / 2, pair);
        DX_UNROLL
        for (int half = 0; half < (V > 1 ? 2 : 1); ++half) {
          const uint32_t draw = half || second_only ? swap_halves(word) : word;
          if constexpr (D == Distribution::uniform) z[2 * pair + half] = uniform<FloatMath>(draw);
          else z[2 * pair + half] = draw >= threshold;
        }
      }
    }
  }
}

}  // namespace dx::cuda
