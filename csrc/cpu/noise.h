// The elementwise kernel. For each tile it draws noise values, whatever the element type, and then applies
// them, whatever the distribution.
#pragma once

#include <numeric>

#include "mask.h"
#include "parallel.h"
#include "reader.h"

namespace dx::DX_ISA {

// Vectors that are computed together. No store comes between them, so the compiler may interleave their long
// chains of arithmetic.
constexpr int kTogether = 4;

// out[i] = compute(read, z[i % period]), where read(pointer) gives the matching elements of an input. The period
// is a multiple of kTogether * kLanes, or 0 if z does not repeat.
template <class T, class Compute>
DX_INLINE void map_elements(T* out, int64_t count, const float* z, int64_t period, Compute compute) {
  using M = MathFor<T>;
  constexpr int kStep = kTogether * M::kWidth;
  int64_t i = 0, place = 0;
  const auto vector_at = [&](int ahead) __attribute__((always_inline)) {
    return compute([at = i + ahead](const T* from) { return load(from + at); }, M::from_floats(z + place + ahead));
  };
  for (; i + kStep <= count; i += kStep, place = place + kStep == period ? 0 : place + kStep) {
    typename M::Float results[kTogether];
    DX_UNROLL
    for (int n = 0; n < kTogether; ++n) results[n] = vector_at(n * M::kWidth);
    DX_UNROLL
    for (int n = 0; n < kTogether; n += 2) store_two(out + i + n * M::kWidth, results[n], results[n + 1]);
  }
  for (; i + M::kWidth <= count; i += M::kWidth, place += M::kWidth) store(out + i, vector_at(0));
  if (const int64_t rest = count - i) {
    const auto read = [i, rest](const T* from) { return load_part(from + i, rest); };
    store_part(out + i, compute(read, M::from_floats(z + place)), rest);
  }
}

// Consecutive elements of each tensor of a call. In a fused call, an input that it lacks is all zeros.
template <class T>
struct Piece {
  const T *x, *bias, *other;
  T* out;
  int64_t count;
};

template <class T>
using ApplyPiece = void (*)(const NoiseCall& call, const Piece<T>& piece, const float* z);

template <class T>
constexpr T kZeros[kTile] = {};

template <class T>
DX_INLINE void apply_periodic(const NoiseCall& call, const T* x, T* out, int64_t count, const float* z,
                              int64_t period) {
  const auto affine = call.affine.to<typename MathFor<T>::Scalar>();
  map_elements(out, count, z, period, [=](auto read, auto z) __attribute__((always_inline)) {
    return read(x) * affine.gain_at(z) + affine.shift_at(z);
  });
}

template <class T>
void apply_affine(const NoiseCall& call, const Piece<T>& piece, const float* z) {
  apply_periodic(call, piece.x, piece.out, piece.count, z, 0);
}

template <class T, Activation A, bool Backward>
DX_INTERLEAVED void apply_fused(const NoiseCall& call, const Piece<T>& piece, const float* z) {
  using M = MathFor<T>;
  const auto affine = call.affine.to<typename M::Scalar>();
  const T *x = piece.x, *bias = piece.bias, *other = piece.other;
  map_elements(piece.out, piece.count, z, 0, [=](auto read, auto z) __attribute__((always_inline)) {
    return fuse<M, A, Backward>(read(x) + read(bias), affine.gain_at(z), read(other));
  });
}

// The bias of elements [first, first + count), copied to `scratch` if they span rows.
template <class T>
DX_INLINE const T* bias_of_tile(const Fusion& fusion, int64_t first, int64_t count, T* scratch) {
  const T* bias = static_cast<const T*>(fusion.bias);
  if (!bias) return kZeros<T>;
  const int64_t column = first % fusion.width, to_row_end = fusion.width - column;
  if (count <= to_row_end) return bias + column;
  __builtin_memcpy(scratch, bias + column, to_row_end * sizeof(T));
  __builtin_memcpy(scratch + to_row_end, bias, lesser(column, count - to_row_end) * sizeof(T));
  repeat_start(scratch, fusion.width, count);
  return scratch;
}

// A span is the elements that share one row of the mask. Where it can, a run of values serves all of its span.
template <class T>
void broadcast_range(const NoiseCall& call, Key key, const T* x, T* out, int64_t begin, int64_t end) {
  constexpr int64_t kLongRun = 512;  // elements that repay a loop of their own
  const int64_t inner = call.geometry.inner, span = call.geometry.repeat * inner;
  const int64_t period = std::lcm(inner, kTogether * kLanes);
  alignas(64) float z[kTile + 4 * kLanes];
  BroadcastMask mask(call, key, begin, end);
  const auto each_span = [&](auto body) {
    for (int64_t first = begin, stop = begin - begin % span + span; first < end; first = stop, stop += span) {
      body(first, lesser(stop, end));
    }
  };
  if (period <= kTile && span >= greater(2 * period, kLongRun)) {
    each_span([&](int64_t first, int64_t stop) {
      mask.next(z, lesser(stop - first, period));
      mask.finish_row();
      apply_periodic(call, x + first, out + first, stop - first, z, period);
    });
  } else if (inner >= kLongRun) {
    each_span([&](int64_t first, int64_t stop) {
      const int64_t row = first / span * inner, all_columns = lesser(first + inner, stop);
      for (int64_t count; first < all_columns; first += count) {
        count = lesser(lesser(all_columns - first, inner - first % inner), BroadcastMask::kMostValues);
        const float* values = mask.values(row + first % inner, count);
        for (int64_t at = first; at < stop; at += inner) {
          apply_affine<T>(call, {x + at, nullptr, nullptr, out + at, lesser(count, stop - at)}, values);
        }
      }
    });
  } else {
    for (int64_t first = begin; first < end; first += kTile) {
      const int64_t count = lesser(kTile, end - first);
      mask.next(z, count);
      apply_affine<T>(call, {x + first, nullptr, nullptr, out + first, count}, z);
    }
  }
}

// For inputs that are laid out and typed as the output is.
template <class T>
void dense_range(const NoiseCall& call, ApplyPiece<T> apply, int64_t sample, int64_t begin, int64_t end) {
  const T* x = static_cast<const T*>(call.x.data) + sample * call.x.sample_stride;
  T* out = static_cast<T*>(call.out) + sample * call.geometry.size;
  const Key key = call.keys.of_sample(sample);
  if (call.geometry.repeat > 1) return broadcast_range(call, key, x, out, begin, end);
  const T* other = static_cast<const T*>(call.fusion.other.data);
  alignas(64) float z[kTile];
  alignas(64) T scratch[kTile];
  for (int64_t first = begin; first < end; first += kTile) {
    const int64_t count = lesser(kTile, end - first);
    const auto bytes = [first](const T* stream) { return reinterpret_cast<const char*>(stream + first); };
    fill(call, key, first, count, z, {{bytes(x), bytes(out), bytes(other ? other : x)}, sizeof(T)});
    const T* bias = bias_of_tile(call.fusion, first, count, scratch);
    apply(call, {x + first, bias, other ? other + first : kZeros<T>, out + first, count}, z);
  }
}

// Channel dropout of a slice: one value serves whole rows, which go straight from the input to the output.
template <class T>
void sliced_runs_range(const NoiseCall& call, ApplyPiece<T>, int64_t sample, int64_t begin, int64_t end) {
  using M = MathFor<T>;
  const int64_t repeat = call.geometry.repeat;
  const auto affine = call.affine.to<typename M::Scalar>();
  Reader<T> x(call.x, sample, begin);
  BroadcastMask mask(call, call.keys.of_sample(sample), begin, end);
  T* out = static_cast<T*>(call.out) + sample * call.geometry.size + begin;
  for (int64_t run = begin / repeat, first = begin; first < end; first = ++run * repeat) {
    const auto z = typename M::Scalar(*mask.values(run, 1)) - typename M::Float{};
    const auto gain = affine.gain_at(z), shift = affine.shift_at(z);
    x.each_row(lesser((run + 1) * repeat, end) - first, [&](const T* row, int64_t length) __attribute__((always_inline)) {
      const auto at = [&](int64_t i) __attribute__((always_inline)) { return load(row + i) * gain + shift; };
      int64_t i = 0;
      for (; i + 2 * M::kWidth <= length; i += 2 * M::kWidth) store_two(out + i, at(i), at(i + M::kWidth));
      if (i + M::kWidth < length) store(out + i, at(i));
      // The last vector overlaps the one before it, which is harmless since a slice is never its own output.
      if (length < M::kWidth) store_part(out, load_part(row, length) * gain + shift, length);
      else if (i < length) store(out + length - M::kWidth, at(length - M::kWidth));
      out += length;
    });
  }
}

// For inputs of any strides. With mixed dtypes T is float, and each piece is converted while it is in the cache.
template <class T>
void strided_range(const NoiseCall& call, ApplyPiece<T> apply, int64_t sample, int64_t begin, int64_t end) {
  const Fusion& fusion = call.fusion;
  const Key key = call.keys.of_sample(sample);
  Reader<T> x(call.x, sample, begin), other(fusion.other, sample, begin);
  BroadcastMask mask(call, key, begin, end);
  alignas(64) float z[kTile + 4 * kLanes];
  alignas(64) T bias_scratch[kTile], results[kTile];
  for (int64_t first = begin; first < end; first += kTile) {
    const int64_t count = lesser(kTile, end - first), at = sample * call.geometry.size + first;
    if (call.geometry.repeat > 1) mask.next(z, count);
    else fill(call, key, first, count, z, {});
    const T* bias = kZeros<T>;
    if (fusion.bias) {
      with_stored_type<T>(call.x.dtype, [&](auto stored) {
        alignas(64) decltype(stored) scratch[kTile];
        convert(bias_of_tile(fusion, first, count, scratch), bias_scratch, count);
        bias = bias_scratch;
      });
    }
    T* out = call.dtype == kDtypeOf<T> ? static_cast<T*>(call.out) + at : results;
    for (int64_t done = 0, length; done < count; done += length) {
      length = other.piece_length(x.piece_length(count - done));
      const T* others = fusion.other.data ? other.next(length) : kZeros<T>;
      apply(call, {x.next(length), bias + done, others, out + done, length}, z + done);
    }
    if (out != results) continue;
    with_stored_type<T>(call.dtype,
                        [&](auto stored) { convert(results, static_cast<decltype(stored)*>(call.out) + at, count); });
  }
}

// Up to this many elements, waking the team costs more than it saves.
constexpr int64_t kFullMaskGrain = 16384;
// A broadcast mask only moves memory. With PyTorch's own grain, the data stays with the core that has it cached.
constexpr int64_t kBroadcastGrain = 32768;
// All samples of a fanned-out chunk are drawn while it is in the cache, so x leaves memory once.
constexpr int64_t kFanOutChunk = 16384;

inline void noise(const NoiseCall& call, int threads) {
  const int64_t samples = call.geometry.samples, size = call.geometry.size;
  const int64_t grain = call.geometry.repeat == 1 ? kFullMaskGrain : kBroadcastGrain;
  const int64_t workers = lesser(ceil_div(samples * size, grain), int64_t(threads));
  // Chunks are near equal in length, so equal counts of (chunk, sample) pairs balance the threads.
  const int64_t tiles = ceil_div(size, kTile);
  const int64_t chunks = lesser(tiles, samples > 1 ? ceil_div(size, kFanOutChunk) : workers);
  const bool mixed = call.x.dtype != call.dtype || (call.fusion.other.data && call.fusion.other.dtype != call.dtype);
  with_dtype<Half, BFloat16>(mixed ? Dtype::float32 : call.dtype, [&](auto element) {
    using T = decltype(element);
    const bool sliced_runs = call.geometry.inner == 1 && call.x.strides[0] == 1 && !mixed &&
                             lesser(call.geometry.repeat, call.x.sizes[0]) >= MathFor<T>::kWidth;
    const auto range = call.is_dense() ? dense_range<T> : sliced_runs ? sliced_runs_range<T> : strided_range<T>;
    ApplyPiece<T> apply = apply_affine<T>;
    if (call.fusion.any()) {
      with_fusion(call.fusion, [&](auto activation, auto backward) {
        apply = apply_fused<T, activation.value, backward.value>;
      });
    }
    const auto start = [&](int64_t chunk) {
      return lesser(size, (tiles / chunks * chunk + lesser(chunk, tiles % chunks)) * kTile);
    };
    parallel_for(chunks * samples, workers, threads, [&](int64_t first, int64_t end) {
      for (int64_t chunk = first / samples, sample = first % samples; first < end; ++chunk, sample = 0) {
        const int64_t from = start(chunk), to = start(chunk + 1);
        for (; sample < samples && first < end; ++sample, ++first) range(call, apply, sample, from, to);
      }
    });
  });
}

}  // namespace dx::DX_ISA
