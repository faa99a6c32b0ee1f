// Philox4x32-10 (Salmon et al. 2011), over one block or a vector of blocks.
#pragma once

#include "portable.h"

namespace dx {

struct Key {
  uint64_t seed, offset;
};

// Where a launch finds its keys: in memory if `words` is set (so that a CUDA graph can refresh them), else here.
struct Keys {
  Key value;
  const uint64_t* words;
  bool per_sample;  // `words` holds a key for each sample; otherwise samples count up in the offset

  DX_INLINE Key of_sample(int64_t sample) const {
    if (!words) return {value.seed, value.offset + sample};
    const uint64_t* own = words + (per_sample ? 2 * sample : 0);
    return {own[0], own[1] + (per_sample ? 0 : sample)};
  }
};

struct ScalarWord {
  using Type = uint32_t;

  static DX_INLINE void multiply(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
#ifdef __CUDA_ARCH__
    // Written as a 64-bit product, each multiplication gains an addition of zero.
    asm("{.reg .u64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product;}"
        : "=r"(low), "=r"(high)
        : "r"(a), "r"(b));
#else
    const uint64_t product = uint64_t(a) * b;
    high = uint32_t(product >> 32);
    low = uint32_t(product);
#endif
  }
};

// The ten rounds on N independent counters, in place. Interleaving them hides the multiply's latency.
template <class Word, int N>
DX_INLINE void philox_rounds(typename Word::Type (&c)[N][4], uint64_t seed) {
  uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
  DX_UNROLL
  for (int round = 0; round < 10; ++round) {
    DX_UNROLL
    for (int n = 0; n < N; ++n) {
      typename Word::Type high0, low0, high1, low1;
      Word::multiply(c[n][0], 0xD2511F53u, high0, low0);
      Word::multiply(c[n][2], 0xCD9E8D57u, high1, low1);
      c[n][0] = high1 ^ (c[n][1] ^ k0);
      c[n][1] = low1;
      c[n][2] = high0 ^ (c[n][3] ^ k1);
      c[n][3] = low0;
    }
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
}

struct Block {
  uint32_t word[4];
};

DX_INLINE Block philox_block(Key key, uint64_t block) {
  uint32_t c[1][4] = {{uint32_t(key.offset), uint32_t(key.offset >> 32), uint32_t(block), uint32_t(block >> 32)}};
  philox_rounds<ScalarWord>(c, key.seed);
  return {{c[0][0], c[0][1], c[0][2], c[0][3]}};
}

// The key that block 2^63 + n spells.
DX_INLINE Key folded(Key key, uint64_t n) {
  const Block block = philox_block(key, n | uint64_t(1) << 63);
  return {block.word[0] | uint64_t(block.word[1]) << 32, block.word[2] | uint64_t(block.word[3]) << 32};
}

// An odd element's draw is its word with the halves swapped.
template <class U>
DX_INLINE U swap_halves(U word) {
  return (word << 16) | (word >> 16);
}

}  // namespace dx
