// The elementwise kernel. A thread moves several 16-byte packs and runs Philox once for each.
#pragma once

#include "../noise_call.h"
#include "divisor.cuh"
#include "launch.cuh"
#include "stream.cuh"

namespace dx::cuda {

// `runs` has one value for consecutive elements (NCHW); `rows` repeats a row of values (channels_last).
enum class MaskShape { full, runs, rows };

// What happens to an element once its noise is known. `Inputs` is what that needs from memory besides x.
template <class T>
struct AffineStep {
  static constexpr int kInFlight = 4;
  Affine<Wide<T>> affine;
  Wide<T> kept_gain, kept_shift;

  static AffineStep of(const NoiseCall& call) {
    const auto affine = call.affine.to<Wide<T>>();
    return {affine, affine.gain_at(Wide<T>(1)), affine.shift_at(Wide<T>(1))};
  }

  template <int V>
  struct Inputs {};

  template <int V>
  DX_INLINE Inputs<V> load(uint64_t) const {
    return {};
  }

  template <int V>
  DX_INLINE Wide<T> operator()(Wide<T> x, bool kept, Inputs<V>, int) const {
    return kept ? x * kept_gain + kept_shift : x * affine.gain + affine.shift;
  }

  template <int V>
  DX_INLINE Wide<T> operator()(Wide<T> x, float z, Inputs<V>, int) const {
    return x * affine.gain_at(Wide<T>(z)) + affine.shift_at(Wide<T>(z));
  }
};

template <class T, Activation A, bool Backward>
struct FusedStep {
  static constexpr int kInFlight = 2;  // of up to three inputs each
  const T *bias, *other;
  Divisor width;
  Wide<T> kept_gain;

  static FusedStep of(const NoiseCall& call) {
    const Fusion& fusion = call.fusion;
    return {static_cast<const T*>(fusion.bias), static_cast<const T*>(fusion.other.data),
            Divisor::of(fusion.width), Wide<T>(call.affine.gain_z)};
  }

  template <int V>
  struct Inputs {
    Pack<T, V> bias, other;
  };

  template <int V>
  DX_INLINE Inputs<V> load(uint64_t index) const {
    Inputs<V> inputs{};
    if (bias) inputs.bias = Pack<T, V>::load(bias + width.remainder(index));
    if (other) inputs.other = Pack<T, V>::load(other + index);
    return inputs;
  }

  template <int V>
  DX_INLINE Wide<T> operator()(Wide<T> x, bool kept, const Inputs<V>& inputs, int i) const {
    return fuse<MathFor<T>, A, Backward>(x + inputs.bias[i], kept ? kept_gain : 0, inputs.other[i]);
  }
};

template <class T, Distribution D, MaskShape Shape, class Step>
struct NoiseKernel {
  static constexpr int kThreads = 128;  // small blocks spread a small tensor over more multiprocessors
  static constexpr int kWidth = kPackWidth<T>;
  static constexpr int kTile = kThreads * Step::kInFlight * kWidth;

  const T* x;
  T* out;
  int64_t x_stride, size;
  bool packable;  // no pack needs more of the mask or the bias than `noise_at` and `Step::load` give it
  Keys keys;
  uint32_t threshold;
  Divisor samples, slab, inner;  // a slab is repeat * inner elements
  Step step;

  template <int V>
  DX_INLINE void noise_at(Key key, uint64_t index, NoiseValue<D>* z) const {
    if constexpr (Shape == MaskShape::full) {
      draw_noise<D, V>(key, threshold, index, z);
    } else if constexpr (Shape == MaskShape::rows) {
      draw_noise<D, V>(key, threshold, slab.quotient(index) * inner.value + inner.remainder(index), z);
    } else {
      // A run is at least as long as a pack, so a pack meets two at most.
      const uint64_t run = slab.quotient(index);
      const int left = int(lesser((run + 1) * slab.value - index, uint64_t(V)));
      NoiseValue<D> current, next;
      draw_noise<D, 1>(key, threshold, run, &current);
      next = current;
      if (V > 1 && left < V) draw_noise<D, 1>(key, threshold, run + 1, &next);
      DX_UNROLL
      for (int i = 0; i < V; ++i) z[i] = i < left ? current : next;
    }
  }

  // This thread's packs among elements [begin, end) of the tile at `tile`. Every load is issued before any
  // store, which keeps them all in flight although out may be x.
  template <int V, bool Whole>
  DX_INLINE void process(const T* from, T* to, Key key, uint64_t tile, uint32_t begin, uint32_t end) const {
    Pack<T, V> packs[Step::kInFlight];
    typename Step::template Inputs<V> inputs[Step::kInFlight];
    DX_UNROLL
    for (int n = 0; n < Step::kInFlight; ++n) {
      const uint32_t place = begin + n * kThreads * V;
      if (!Whole && place >= end) continue;
      packs[n] = Pack<T, V>::load(from + begin + n * kThreads * V);
      inputs[n] = step.template load<V>(tile | place);
    }
    DX_UNROLL
    for (int n = 0; n < Step::kInFlight; ++n) {
      const uint32_t place = begin + n * kThreads * V;
      if (!Whole && place >= end) break;
      NoiseValue<D> z[V];
      noise_at<V>(key, tile | place, z);
      Wide<T> results[V];
      DX_UNROLL
      for (int i = 0; i < V; ++i) results[i] = step(packs[n][i], z[i], inputs[n], i);
      Pack<T, V>::rounded(results).store(to + begin + n * kThreads * V);
    }
  }

  DX_INLINE void operator()(uint32_t block, uint32_t thread) const {
    // Neighbouring blocks take the same tile of different samples, so a fanned-out x leaves DRAM once.
    const uint32_t tile_number = samples.value == 1 ? block : uint32_t(samples.quotient(block));
    const uint32_t sample = block - tile_number * uint32_t(samples.value);
    const uint64_t tile = uint64_t(tile_number) * kTile;
    const uint32_t count = uint32_t(lesser(size - int64_t(tile), int64_t(kTile)));
    const T* from = x + sample * x_stride + tile;
    T* to = out + sample * size + tile;
    const Key key = keys.of_sample(sample);

    uint32_t packed = 0;
    if (packable && (uintptr_t(from) | uintptr_t(to)) % 16 == 0) {
      if (count == kTile) return process<kWidth, true>(from, to, key, tile, thread * kWidth, kTile);
      packed = count / kWidth * kWidth;
      process<kWidth, false>(from, to, key, tile, thread * kWidth, packed);
    }
    // The ragged end, or all of a misaligned tile.
    for (uint32_t begin = packed + thread; begin < count; begin += kThreads * Step::kInFlight) {
      process<1, false>(from, to, key, tile, begin, count);
    }
  }
};

template <class T, Distribution D, MaskShape Shape, class Step>
void launch_noise(const NoiseCall& call, bool packable, Queue queue) {
  using Kernel = NoiseKernel<T, D, Shape, Step>;
  const auto& [samples, size, repeat, inner] = call.geometry;
  const Kernel kernel{static_cast<const T*>(call.x.data), static_cast<T*>(call.out), call.x.sample_stride, size,
                      packable, call.keys, call.threshold, Divisor::of(samples), Divisor::of(repeat * inner),
                      Divisor::of(inner), Step::of(call)};
  launch(kernel, ceil_div(size, Kernel::kTile) * samples, queue);
}

template <class T>
void noise_of(const NoiseCall& call, Queue queue) {
  constexpr int kWidth = kPackWidth<T>;
  if (const Fusion& fusion = call.fusion; fusion.any()) {
    const bool packable = fusion.width % kWidth == 0 || !fusion.bias;
    const bool aligned = (uintptr_t(fusion.bias) | uintptr_t(fusion.other.data)) % 16 == 0;
    return with_fusion(fusion, [&](auto activation, auto backward) {
      using Step = FusedStep<T, decltype(activation)::value, decltype(backward)::value>;
      launch_noise<T, Distribution::bernoulli, MaskShape::full, Step>(call, packable && aligned, queue);
    });
  }
  const int64_t repeat = call.geometry.repeat, inner = call.geometry.inner;
  with_distribution(call.distribution, [&](auto distribution) {
    constexpr Distribution D = decltype(distribution)::value;
    if (repeat == 1) launch_noise<T, D, MaskShape::full, AffineStep<T>>(call, true, queue);
    else if (inner == 1) launch_noise<T, D, MaskShape::runs, AffineStep<T>>(call, repeat >= kWidth, queue);
    else launch_noise<T, D, MaskShape::rows, AffineStep<T>>(call, inner % kWidth == 0, queue);
  });
}

}  // namespace dx::cuda
