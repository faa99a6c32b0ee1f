// Attention's forward pass. A run of queries meets the keys a block at a time, and keeps for each query the highest
// score so far, the sum of exp(score - highest), and the values weighted by those terms that dropout keeps.
#pragma once

#include <limits>

#include "attention_tile.h"

namespace dx::DX_ISA {

// By halves, as in `sum_of_lanes`.
template <class Scalar, class V>
DX_INLINE Scalar highest_lane(V v) {
  if constexpr (sizeof v == 2 * sizeof(Scalar)) {
    return greater(v[0], v[1]);
  } else {
    typedef Scalar Narrow __attribute__((vector_size(sizeof v / 2)));
    const Narrow low = load_as<Narrow>(&v), high = load_as<Narrow>(reinterpret_cast<char*>(&v) + sizeof v / 2);
    return highest_lane<Scalar>(greater(low, high));
  }
}

// How the work is cut: a run is the queries of one head that one thread takes through all the keys.
// Only `run_rows` depends on the number of threads, and the results do not depend on it.
struct ForwardPlan {
  const AttentionCall& call;
  int64_t block_keys, run_rows;

  ForwardPlan(const AttentionCall& call, int threads, int64_t scalar_size) : call(call) {
    const int64_t key_bytes = (call.width + call.value_width) * scalar_size;
    block_keys = block_size(call.keys, keys_within(512 << 10, key_bytes), kBlockKeysStep);
    // Each run reads all keys again, so runs are long unless that would leave threads idle.
    const int64_t least_runs = threads == 1 ? 1 : ceil_div(4 * threads, call.heads);
    const int64_t most_tiles = lesser(ceil_div(call.queries, least_runs * kTileRows), int64_t(8));
    run_rows = block_size(call.queries, most_tiles * kTileRows, kTileRows);
  }
};

template <class Scalar>
class Forward {
 public:
  Forward(const ForwardPlan& plan, PanelCutter<Scalar>& cut) : plan_(plan), call_(plan.call), tile_(plan.call) {
    const int64_t rows = lesser(plan.run_rows, call_.queries), keys = lesser(plan.block_keys, call_.keys);
    queries_ = cut(rows, call_.width), sums_ = cut(rows, call_.value_width);
    strip_ = cut(kWidth, call_.width), key_columns_ = cut(round_up(call_.width, kWidth), keys);
    values_ = cut(keys, call_.value_width), weights_ = cut(lesser(kTileRows, rows), keys);
    highest_ = cut(1, rows).data, totals_ = cut(1, rows).data;
  }

  void attend(const Head& head, int64_t first, int64_t rows) {
    using A = AttentionCall;
    read_rows(head[A::query], first, rows, call_.width, queries_, Scalar(call_.scale));
    // Finite, so that a query that sees nothing meets no inf - inf.
    for (int64_t row = 0; row < rows; ++row) highest_[row] = kLowest, totals_[row] = 0;

    const int64_t all_keys = call_.causal ? lesser(call_.keys, first + rows) : call_.keys;
    for (int64_t key = 0; key < all_keys; key += plan_.block_keys) {
      const int64_t keys = lesser(plan_.block_keys, all_keys - key);
      bool is_read = false;
      for (int64_t row = 0; row < rows; row += kTileRows) {
        tile_.place(head, first + row, lesser(kTileRows, rows - row), key, keys);
        if (!tile_.columns) {
          if (key == 0) sums_.from(row).clear(tile_.rows);
          continue;
        }
        if (!is_read) {
          read_columns(head[A::k], key, keys, call_.width, key_columns_, strip_);
          read_rows(head[A::v], key, keys, call_.value_width, values_);
          is_read = true;
        }
        tile_.score(queries_.from(row), key_columns_, weights_);
        raise_highest(highest_ + row, totals_ + row, sums_.from(row));
        exponentiate(highest_ + row, totals_ + row);
        tile_.sum_over_keys(weights_, values_, sums_.from(row), call_.value_width, key > 0);
      }
    }

    for (int64_t row = 0; row < rows; ++row) {
      Scalar* stats = reinterpret_cast<Scalar*>(head[A::stats].at(first + row));
      stats[0] = highest_[row];
      stats[1] = totals_[row] == 0 ? 0 : 1 / totals_[row];
      totals_[row] = stats[1] * Scalar(call_.gain);
    }
    write_rows(sums_, rows, call_.value_width, head[A::out], first, totals_);
    if (head[A::exact_out].data) write_rows(sums_, rows, call_.value_width, head[A::exact_out], first, totals_);
  }

 private:
  using M = MathFor<Scalar>;
  using Vector = typename M::Float;
  static constexpr int kWidth = M::kWidth;
  static constexpr Scalar kLowest = std::numeric_limits<Scalar>::lowest();

  // Takes in the tile's highest scores, and shrinks what earlier blocks have summed to match.
  __attribute__((noinline)) void raise_highest(Scalar* highest, Scalar* totals, Panel<Scalar> sums) {
    const int64_t rows = tile_.rows, width = call_.value_width;
    for (int64_t row = 0; row < rows; ++row) {
      const Scalar *scores = weights_[row], before = highest[row];
      Vector tops[4] = {before - Vector{}, before - Vector{}, before - Vector{}, before - Vector{}};
      int64_t i = 0;
      for (; i + 3 * kWidth < tile_.ends[row]; i += 4 * kWidth) {
        DX_UNROLL
        for (int n = 0; n < 4; ++n) tops[n] = greater(tops[n], load(scores + i + n * kWidth));
      }
      for (; i < tile_.ends[row]; i += kWidth) tops[0] = greater(tops[0], load(scores + i));
      highest[row] = highest_lane<Scalar>(greater(greater(tops[0], tops[1]), greater(tops[2], tops[3])));
      shrink_[row] = before - highest[row];
    }
    if (tile_.first_key == 0) return;
    for (int64_t row = 0; row < rows; row += kWidth) store(shrink_ + row, weight_of(load(shrink_ + row)));
    for (int64_t row = 0; row < rows; ++row) {
      const Scalar shrink = shrink_[row];
      totals[row] *= shrink;
      for (int64_t i = 0; i < width; i += kWidth) store(sums[row] + i, load(sums[row] + i) * shrink);
    }
  }

  // Turns the scores into weights after dropout, still without the division by their total.
  __attribute__((noinline)) void exponentiate(const Scalar* highest, Scalar* totals) {
    for (int64_t row = 0; row < tile_.rows; ++row) {
      const float* kept = tile_.kept(row);
      Scalar *weights = weights_[row], top = highest[row];
      Vector total{};
#pragma GCC unroll 2
      for (int64_t i = 0, end = tile_.ends[row]; i < end; i += kWidth) {
        const Vector weight = weight_of(load(weights + i) - top);
        total += weight;
        store(weights + i, weight * M::from_floats(kept + i));
      }
      totals[row] += sum_of_lanes<Scalar>(total);
      tile_.clear_beyond(row, weights);
    }
  }

  const ForwardPlan& plan_;
  const AttentionCall& call_;
  Tile<Scalar> tile_;
  Panel<Scalar> queries_, sums_, strip_, key_columns_, values_, weights_;
  Scalar *highest_, *totals_, shrink_[kTileRows] = {};
};

// Products that are worth one visit to the counter that the threads share.
constexpr int64_t kProductsPerItem = 1 << 19;

template <class Scalar>
void attention_as(const AttentionCall& call, int threads) {
  const ForwardPlan plan(call, threads, sizeof(Scalar));
  const int64_t runs_per_head = ceil_div(call.queries, plan.run_rows), runs = call.heads * runs_per_head;
  const int64_t weights_per_run = lesser(plan.run_rows, call.queries) * call.keys;
  const int64_t worthwhile = kProductsPerItem / weights_per_run / (call.width + call.value_width);
  const int64_t per_item = greater(lesser(worthwhile, runs / (4 * threads)), int64_t(1));
  const int64_t items = ceil_div(runs, per_item);
  share_out<Forward<Scalar>, Scalar>(plan, items, threads, [&](auto& worker, int64_t, int64_t item) {
    if (runs_per_head == 1) item = spread(item, items, threads);
    for (int64_t run = item * per_item; run < lesser(runs, (item + 1) * per_item); ++run) {
      // The last queries go first. They have the most to do in a causal call, so threads finish close together.
      const int64_t first = (runs_per_head - 1 - run % runs_per_head) * plan.run_rows;
      worker.attend(Head(call, run / runs_per_head), first, lesser(plan.run_rows, call.queries - first));
    }
  });
}

inline void attention(const AttentionCall& call, int threads) {
  if (call.first_head[call.query].dtype == Dtype::float64) attention_as<double>(call, threads);
  else attention_as<float>(call, threads);
}

}  // namespace dx::DX_ISA
