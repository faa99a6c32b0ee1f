// Softmax, entropy, votes and moments in one pass over a chunk of logits. Each tile is copied to scratch memory,
// which pads it to whole vectors and takes its rows, often a power of two apart, out of one cache set.
#pragma once

#include "../softmax_call.h"
#include "elements.h"
#include "parallel.h"

namespace dx::DX_ISA {

// For z >= 1, from the series of atanh. Good to the rounding of the result.
DX_INLINE F32 logarithm(F32 z) {
  constexpr uint32_t kRootHalf = 0x3F3504F3;
  const U32 bits = U32(z) - kRootHalf;
  const F32 m = F32((bits & 0x007FFFFFu) + kRootHalf), t = (m - 1.0f) / (m + 1.0f);
  return FloatMath::to_float(bits >> 23) * 0.693147181f + t * horner(t * t, 2.0f / 9, 2.0f / 7, 0.4f, 2.0f / 3, 2.0f);
}

// Replaces logits by exp(logit - top), and adds that to `total` and its product with the exponent to `weighted`.
DX_INLINE void exponentiate(float* logits, F32 top, F32& total, F32& weighted) {
  const F32 lowest = F32{} - 88.0f, difference = load(logits) - top;
  const F32 exponent = lowest > difference ? lowest : difference;  // or -inf would give 0 * inf
  const F32 e = FloatMath::exp(exponent);
  store(logits, e);
  total += e;
  weighted += e * exponent;
}

DX_INLINE F32 entropy_of(F32 total, F32 weighted) { return logarithm(total) - weighted / total; }

DX_INLINE void gather(float* __restrict to, const float* __restrict from, int64_t stride, int64_t count) {
  if (stride == 1) {
    __builtin_memcpy(to, from, count * sizeof(float));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
  }
}

DX_INLINE void add_moments(const SoftmaxCall& call, int64_t sample, int64_t at, const float* __restrict probabilities,
                           int64_t count) {
  float* __restrict origin = call.origin + at;
  double *__restrict sums = call.sums + at, *__restrict squares = call.squares + at;
  if (call.first && sample == 0) return gather(origin, probabilities, 1, count);
  for (int64_t i = 0; i < count; ++i) {
    const double deviation = probabilities[i] - origin[i];
    sums[i] += deviation;
    squares[i] += deviation * deviation;
  }
}

// One position, with the lanes across its classes.
inline void softmax_row(const SoftmaxCall& call, int64_t outer, float* row) {
  const int64_t classes = call.classes, padded = ceil_div(classes, kLanes) * kLanes;
  for (int64_t sample = 0; sample < call.samples; ++sample) {
    store(row + padded - kLanes, F32{} - __builtin_inff());
    gather(row, call.logits + sample * call.strides[0] + outer * call.strides[1], call.strides[2], classes);
    F32 tops = load(row), totals{}, weighteds{};
    I32 starts{};
    for (int64_t c = kLanes; c < padded; c += kLanes) {
      const F32 x = load(row + c);
      starts = x > tops ? I32{} + int32_t(c) : starts;
      tops = x > tops ? x : tops;
    }
    float top = tops[0];
    int32_t winner = starts[0];
    for (int lane = 1; lane < kLanes; ++lane) {
      const bool wins = (tops[lane] > top) | ((tops[lane] == top) & (starts[lane] + lane < winner));
      winner = wins ? starts[lane] + lane : winner;
      top = wins ? tops[lane] : top;
    }
    // Short runs in float, joined in double, so that a large vocabulary loses no digits.
    double total = 0, weighted = 0;
    for (int64_t c = 0; c < padded; totals = weighteds = F32{}) {
      for (const int64_t end = lesser(padded, c + 32 * kLanes); c < end; c += kLanes) {
        exponentiate(row + c, F32{} + top, totals, weighteds);
      }
      for (int lane = 0; lane < kLanes; ++lane) total += totals[lane], weighted += weighteds[lane];
    }
    const float scale = float(1 / total);
    for (int64_t c = 0; c < padded; c += kLanes) store(row + c, load(row + c) * scale);
    add_moments(call, sample, outer * classes, row, classes);
    call.entropy[outer] += entropy_of(F32{} + float(total), F32{} + float(weighted))[0];
    ++call.votes[outer * classes + winner];
  }
}

// `count` neighbouring positions, with the lanes across them. The rows of `tile` are `width` apart.
inline void softmax_columns(const SoftmaxCall& call, int64_t outer, int64_t first, int64_t count, float* tile,
                            int64_t width) {
  const int64_t classes = call.classes, at = outer * classes * call.inner + first;
  for (int64_t sample = 0; sample < call.samples; ++sample) {
    const float* logits = call.logits + sample * call.strides[0] + outer * call.strides[1] + first * call.strides[3];
    for (int64_t c = 0; c < classes; ++c) gather(tile + c * width, logits + c * call.strides[2], call.strides[3], count);
    for (int64_t i = 0; i < count; i += kLanes) {
      F32 top = load(tile + i), total{}, weighted{};
      I32 winner{};
      for (int64_t c = 1; c < classes; ++c) {
        const F32 x = load(tile + c * width + i);
        winner = x > top ? I32{} + int32_t(c) : winner;
        top = x > top ? x : top;
      }
      for (int64_t c = 0; c < classes; ++c) exponentiate(tile + c * width + i, top, total, weighted);
      const F32 scale = 1.0f / total, entropy = entropy_of(total, weighted);
      for (int64_t c = 0; c < classes; ++c) store(tile + c * width + i, load(tile + c * width + i) * scale);
      for (int lane = 0; lane < lesser(int64_t(kLanes), count - i); ++lane) {
        call.entropy[outer * call.inner + first + i + lane] += entropy[lane];
        ++call.votes[at + winner[lane] * call.inner + i + lane];
      }
    }
    for (int64_t c = 0; c < classes; ++c) add_moments(call, sample, at + c * call.inner, tile + c * width, count);
  }
}

constexpr int64_t kLogitsPerThread = 8192;
constexpr int64_t kLogitsPerTile = 4096, kWidestTile = 256;

inline void softmax_moments(const SoftmaxCall& call, int threads) {
  const int64_t width = greater(int64_t(1), lesser(kWidestTile, kLogitsPerTile / call.classes) / kLanes) * kLanes;
  const int64_t tiles = ceil_div(call.inner, width), logits = call.samples * call.outer * call.classes * call.inner;
  if (call.first) {
    const int64_t count = logits / call.samples;
    __builtin_memset(call.sums, 0, count * sizeof(double));
    __builtin_memset(call.squares, 0, count * sizeof(double));
    __builtin_memset(call.entropy, 0, count / call.classes * sizeof(double));
    __builtin_memset(call.votes, 0, count * sizeof(int32_t));
  }
  parallel_for(call.outer * tiles, logits / kLogitsPerThread, threads, [&](int64_t begin, int64_t end) {
    float* scratch = new float[call.inner == 1 ? call.classes + kLanes : call.classes * width]();
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item % tiles * width;
      if (call.inner == 1) {
        softmax_row(call, item, scratch);
      } else {
        softmax_columns(call, item / tiles, first, lesser(width, call.inner - first), scratch, width);
      }
    }
    delete[] scratch;
  });
}

// A NaN stays one.
DX_INLINE double at_least_zero(double x) { return x < 0 ? 0 : x; }

inline void softmax_summary(const SummaryCall& call, int threads) {
  const int64_t positions = call.outer * call.inner;
  const double samples = double(call.samples);
  parallel_for(positions, 8 * positions * call.classes / kLogitsPerThread, threads, [&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const int64_t first = position / call.inner * call.classes * call.inner + position % call.inner;
      double entropy = 0;
      int32_t most = 0;
      for (int64_t c = 0; c < call.classes; ++c) {
        const int64_t at = first + c * call.inner, to = call.classes_last ? position * call.classes + c : at;
        const double shift = call.sums[at] / samples, mean = call.origin[at] + shift;
        call.mean[to] = float(mean);
        call.std[to] = float(__builtin_sqrt(at_least_zero(call.squares[at] - call.sums[at] * shift) / (samples - 1)));
        entropy -= mean <= 0 ? 0 : mean * __builtin_log(mean);
        most = greater(most, call.votes[at]);
      }
      const double expected = call.entropy[position] / samples;
      const double scores[] = {entropy, expected, at_least_zero(entropy - expected),
                               entropy == entropy ? (samples - most) / samples : entropy};
      for (int score = 0; score < 4; ++score) call.scores[score * positions + position] = float(scores[score]);
    }
  });
}

}  // namespace dx::DX_ISA
