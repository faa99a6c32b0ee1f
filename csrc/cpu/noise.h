// The elementwise kernel. For each tile it draws noise values, whatever the element type, and then applies
// them, whatever the distribution.
#pragma once

#include "mask.h"
#include "parallel.h"

namespace dx::DX_ISA {

// out[i] = compute(read, z[i]), where read(pointer) gives the matching elements of an input.
template <class T, class Compute>
DX_INLINE void map_tile(T* out, const float* z, int64_t count, Compute compute) {
  using M = MathFor<T>;
  int64_t i = 0;
  const auto vector_at = [&](int64_t at) __attribute__((always_inline)) {
    return compute([at](const T* from) { return load(from + at); }, M::from_floats(z + at));
  };
  // No store comes between these vectors, so the compiler may interleave their long chains of arithmetic.
  constexpr int kTogether = 4;
  for (; i + kTogether * M::kWidth <= count; i += kTogether * M::kWidth) {
    typename M::Float results[kTogether];
    DX_UNROLL
    for (int n = 0; n < kTogether; ++n) results[n] = vector_at(i + n * M::kWidth);
    DX_UNROLL
    for (int n = 0; n < kTogether; n += 2) store_two(out + i + n * M::kWidth, results[n], results[n + 1]);
  }
  for (; i + M::kWidth <= count; i += M::kWidth) store(out + i, vector_at(i));
  if (const int64_t rest = count - i) {
    const auto read = [i, rest](const T* from) { return load_part(from + i, rest); };
    store_part(out + i, compute(read, M::from_floats(z + i)), rest);
  }
}

// Applies z to elements [first, first + count) of one sample.
template <class T>
using ApplyTile = void (*)(const NoiseCall& call, const T* x, T* out, int64_t first, int64_t count, const float* z);

template <class T>
void apply_affine(const NoiseCall& call, const T* x, T* out, int64_t first, int64_t count, const float* z) {
  const auto affine = call.affine.to<typename MathFor<T>::Scalar>();
  map_tile(out + first, z, count, [=](auto read, auto z) __attribute__((always_inline)) {
    return read(x + first) * affine.gain_at(z) + affine.shift_at(z);
  });
}

// The bias of elements [first, first + count), copied to `scratch` if they span rows.
template <class T>
DX_INLINE const T* bias_of_tile(const Fusion& fusion, int64_t first, int64_t count, T* scratch) {
  const T* bias = static_cast<const T*>(fusion.bias);
  int64_t column = first % fusion.width;
  if (column + count <= fusion.width) return bias + column;
  for (int64_t done = 0, run; done < count; done += run, column = 0) {
    run = lesser(fusion.width - column, count - done);
    __builtin_memcpy(scratch + done, bias + column, run * sizeof(T));
  }
  return scratch;
}

template <class T, Activation A, bool Backward>
DX_INTERLEAVED void apply_fused(const NoiseCall& call, const T* x, T* out, int64_t first, int64_t count,
                                const float* z) {
  using M = MathFor<T>;
  static constexpr T zeros[kTile] = {};
  alignas(64) T scratch[kTile];
  const T* bias = call.fusion.bias ? bias_of_tile(call.fusion, first, count, scratch) : zeros;
  const T* other = call.fusion.other ? static_cast<const T*>(call.fusion.other) + first : zeros;
  const auto affine = call.affine.to<typename M::Scalar>();
  map_tile(out + first, z, count, [=](auto read, auto z) __attribute__((always_inline)) {
    return fuse<M, A, Backward>(read(x + first) + read(bias), affine.gain_at(z), read(other));
  });
}

template <class T>
void noise_range(const NoiseCall& call, ApplyTile<T> apply, int64_t sample, int64_t begin, int64_t end) {
  const T* x = static_cast<const T*>(call.x) + sample * call.x_stride;
  T* out = static_cast<T*>(call.out) + sample * call.geometry.size;
  const Key key = call.keys.of_sample(sample);
  alignas(64) float z[kTile + 4 * kLanes];
  if (call.geometry.repeat == 1) {
    const T* other = call.fusion.other ? static_cast<const T*>(call.fusion.other) : x;
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t count = lesser(kTile, end - first);
      const auto bytes = [first](const T* stream) { return reinterpret_cast<const char*>(stream + first); };
      fill(call, key, first, count, z, {{bytes(x), bytes(out), bytes(other)}, sizeof(T)});
      apply(call, x, out, first, count, z);
    }
  } else {
    BroadcastMask mask(call, key, begin, end);
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t count = lesser(kTile, end - first);
      mask.next(z, count);
      apply(call, x, out, first, count, z);
    }
  }
}

// Below this many elements a thread, waking the team costs more than it saves.
constexpr int64_t kElementsPerThread = 8192;
// All samples of a fanned-out chunk are drawn while it is in the cache, so x leaves memory once.
constexpr int64_t kFanOutChunk = 16384;

inline void noise(const NoiseCall& call, int threads) {
  const int64_t samples = call.geometry.samples, size = call.geometry.size;
  const int64_t workers = greater(int64_t(1), lesser(samples * size / kElementsPerThread, int64_t(threads)));
  // Chunks are near equal in length, so equal counts of (chunk, sample) pairs balance the threads.
  const int64_t tiles = ceil_div(size, kTile);
  const int64_t chunks = lesser(tiles, samples > 1 ? ceil_div(size, kFanOutChunk) : workers);
  with_dtype<Half, BFloat16>(call.dtype, [&](auto element) {
    using T = decltype(element);
    ApplyTile<T> apply = apply_affine<T>;
    if (call.fusion.any()) {
      with_fusion(call.fusion, [&](auto activation, auto backward) {
        apply = apply_fused<T, activation.value, backward.value>;
      });
    }
    const auto start = [&](int64_t chunk) {
      return lesser(size, (tiles / chunks * chunk + lesser(chunk, tiles % chunks)) * kTile);
    };
    parallel_for(chunks * samples, workers, threads, [&](int64_t first, int64_t end) {
      for (int64_t item = first; item < end; ++item) {
        noise_range(call, apply, item % samples, start(item / samples), start(item / samples + 1));
      }
    });
  });
}

}  // namespace dx::DX_ISA
