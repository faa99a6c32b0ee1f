// What attention's forward and backward kernels share: a tile of scores, with its mask and its dropout.
// A tile has a row for each of a few queries, and a block of keys along the lanes.
#pragma once

#include "attention_rows.h"
#include "parallel.h"
#include "stream.h"

namespace dx::DX_ISA {

// Larger tiles measured no faster. Blocks of keys are multiples of the widest patch of a product.
constexpr int64_t kTileRows = 96, kMostBlockKeys = 512, kBlockKeysStep = 64;

DX_INLINE int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// The size of each of the fewest equal blocks that cover `total`, as a multiple of `step` that is at most `most`.
DX_INLINE int64_t block_size(int64_t total, int64_t most, int64_t step) {
  return round_up(ceil_div(total, ceil_div(total, greater(most / step, int64_t(1)) * step)), step);
}

// The most keys in a block whose panels, at `key_bytes` for each key, should stay within `budget` bytes.
DX_INLINE int64_t keys_within(int64_t budget, int64_t key_bytes) { return lesser(budget / key_bytes, kMostBlockKeys); }

// Cuts one thread's memory into panels. Without memory it only counts, which tells how much to allocate.
template <class Scalar>
struct PanelCutter {
  Scalar* memory = nullptr;
  int64_t used = 0;

  // Rows are an odd number of cache lines apart, so that a column is spread over all sets of the cache.
  Panel<Scalar> operator()(int64_t rows, int64_t columns) {
    constexpr int64_t kLine = 64 / sizeof(Scalar);
    const Panel<Scalar> panel = {memory ? memory + used : nullptr, (ceil_div(columns, kLine) | 1) * kLine};
    used += rows * panel.pitch;
    return panel;
  }
};

// Makes a `Worker(plan, cutter)` on each thread, and calls `run(worker, thread, item)` for each of
// the items. Threads take them in rising order as they become free, so an item may wait for an earlier one.
template <class Worker, class Scalar, class Plan, class Run>
void share_out(const Plan& plan, int64_t items, int threads, const Run& run) {
  PanelCutter<Scalar> counter;
  Worker{plan, counter};
  const int64_t workers = lesser(items, int64_t(threads));
  const PanelMemory<Scalar> memory(workers, counter.used);
  int64_t next = 0;
  parallel_for(workers, workers, threads, [&](int64_t thread, int64_t) {
    PanelCutter<Scalar> cutter{memory.panel[thread]};
    Worker worker{plan, cutter};
    for (int64_t item; (item = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < items;) run(worker, thread, item);
  });
}

// Reorders [0, count) so that numbers that threads take at about the same time lie far apart. Neighbouring heads are
// often interleaved in memory, where threads would take cache lines from each other.
DX_INLINE int64_t spread(int64_t number, int64_t count, int threads) {
  const int64_t share = count / threads;
  return number < share * threads ? number % threads * share + number / threads : number;
}

// The matrices of one query head.
struct Head {
  Matrix matrices[AttentionCall::kOperands];
  Key key;
  int64_t first_weight;  // the index of its first weight in the dropout mask

  Head(const AttentionCall& call, int64_t number)
      : key(call.dropout_keys.of_sample(number / call.heads_per_sample)),
        first_weight(number % call.heads_per_sample * call.queries * call.keys) {
    __builtin_memcpy(matrices, call.first_head, sizeof matrices);
    for (int dim = call.batch_rank - 1; dim >= 0; number /= call.batch_sizes[dim--]) {
      const int64_t index = number % call.batch_sizes[dim];
      const int64_t grouped = dim == call.batch_rank - 1 ? index / call.group : index;
      DX_UNROLL
      for (int operand = 0; operand < AttentionCall::kOperands; ++operand) {
        matrices[operand].data += (call.is_grouped(operand) ? grouped : index) * call.batch_strides[dim][operand];
      }
    }
  }

  DX_INLINE const Matrix& operator[](AttentionCall::Operand operand) const { return matrices[operand]; }
};

// exp(x) for x <= 0, in fewer steps than FloatMath::exp. It is 0 below -64, where a weight is under 2e-28 of its row's
// largest. Smaller ones would make subnormal products, and some processors take a hundred cycles over each of those.
DX_INLINE F32 weight_of(F32 x) {
  constexpr float kRound = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  const F32 rounded = x * kLog2E + kRound, fraction = x * kLog2E - (rounded - kRound);
  const F32 power = horner(fraction, 0.00134072396f, 0.00967186319f, 0.0555030844f, 0.240222349f, 0.693147181f, 1.0f);
  return F32(I32(power * F32(U32(rounded) << 23)) & ~(x < -64.0f));
}

DX_INLINE F64 weight_of(F64 x) { return DoubleMath::exp(x); }

template <class Scalar>
class Tile {
 public:
  using M = MathFor<Scalar>;
  using Vector = typename M::Float;
  static constexpr int kWidth = M::kWidth;

  int64_t first_query, rows, first_key;
  // A row ends after the last key that its query may see, and the tile after its longest row.
  int64_t ends[kTileRows], columns;

  explicit Tile(const AttentionCall& call) : call_(call) {
    if (!call.threshold) {
      for (float& value : kept_) value = 1;
    }
  }

  // Moves to these queries and to `keys` keys from `key` on.
  __attribute__((noinline)) void place(const Head& head, int64_t query, int64_t queries, int64_t key, int64_t keys) {
    head_ = &head, first_query = query, rows = queries, first_key = key;
    drawn_begin_ = drawn_end_ = 0;
    for (int64_t row = 0; row < queries; ++row) {
      ends[row] = call_.causal ? greater(lesser(keys, query + row + 1 - key), int64_t(0)) : keys;
    }
    if (const Matrix mask = head[AttentionCall::mask]; mask.data) {
      with_mask_element<Scalar>(mask, call_.mask_is_boolean, [&](auto element) __attribute__((always_inline)) {
        using T = decltype(element);
        for (int64_t row = 0; row < queries; ++row) {
          if (row && !mask.row_stride && !call_.causal) ends[row] = ends[0];
          else ends[row] = without_hidden_end<T>(mask.at(query + row, key), mask.column_stride, ends[row]);
        }
      });
    }
    columns = 0;
    for (int64_t row = 0; row < queries; ++row) columns = greater(columns, ends[row]);
    step_count_ = 0;
    for (int64_t row = 0, reach = 0; row < queries; ++row) {
      if (ends[row] > reach || row == 0) {
        const int64_t begin = reach;
        reach = lesser(round_up(ends[row], 2 * kWidth), columns);
        steps_[step_count_++] = {row, begin, reach - begin};
      }
      reaches_[row] = reach;
    }
  }

  // Sets `products` to the product of a row for each query and a column for each key.
  void multiply_to_tile(Panel<Scalar> of_queries, Panel<Scalar> of_keys, Panel<Scalar> products, int64_t depth) const {
    for (const Step* step = steps_; step < steps_ + step_count_; ++step) {
      multiply(as_is(of_queries.from(step->row)), part(of_keys, 0, step->column),
               part(products, step->row, step->column), rows - step->row, step->columns, depth, false);
    }
  }

  // Sets or adds to each query's sum of the keys' rows, weighted by `weights`.
  void sum_over_keys(Panel<Scalar> weights, Panel<Scalar> of_keys, Panel<Scalar> sums, int64_t width, bool add) const {
    for (const Step* step = steps_; step < steps_ + step_count_; ++step, add = true) {
      multiply(as_is(part(weights, step->row, step->column)), of_keys.from(step->column), sums.from(step->row),
               rows - step->row, width, step->columns, add);
    }
  }

  // Adds to each key's sum of the queries' rows, weighted by `weights`.
  void sum_over_queries(Panel<Scalar> weights, Panel<Scalar> of_queries, Panel<Scalar> sums, int64_t width) const {
    for (const Step* step = steps_; step < steps_ + step_count_; ++step) {
      multiply(transposed(part(weights, step->row, step->column)), of_queries.from(step->row), sums.from(step->column),
               step->columns, width, rows - step->row, true);
    }
  }

  // Scaled queries times keys, plus the mask. Each row's last vector is filled up with minus infinity.
  __attribute__((noinline)) void score(Panel<Scalar> queries, Panel<Scalar> key_columns, Panel<Scalar> scores) const {
    multiply_to_tile(queries, key_columns, scores, call_.width);
    if (const Matrix mask = (*head_)[AttentionCall::mask]; mask.data) {
      with_mask_element<Scalar>(mask, call_.mask_is_boolean, [&](auto element) __attribute__((always_inline)) {
        using T = decltype(element);
        for (int64_t row = 0; row < rows; ++row) {
          add_mask<T>(mask.at(first_query + row, first_key), mask.column_stride, ends[row], scores[row]);
        }
      });
    }
    Vector lanes{};
    for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = Scalar(lane);
    for (int64_t row = 0; row < rows; ++row) {
      if (const int64_t rest = ends[row] % kWidth) {
        Scalar* last = scores[row] + ends[row] - rest;
        store(last, lanes < Scalar(rest) ? load(last) : Vector{} + hiding_value<Scalar>());
      }
    }
  }

  // Zeroes the vectors past the end of a row that the products still read.
  DX_INLINE void clear_beyond(int64_t row, Scalar* values) const {
    for (int64_t i = round_up(ends[row], kWidth); i < reaches_[row]; i += kWidth) store(values + i, Vector{});
  }

  // 1 for each weight of the row that dropout keeps, and 0 for the others. Rows are asked for in rising order.
  DX_INLINE const float* kept(int64_t row) {
    if (!call_.threshold || !ends[row]) return kept_;
    const int64_t first = head_->first_weight + (first_query + row) * call_.keys + first_key;
    if (first + ends[row] > drawn_end_) {
      // Rows that follow each other closely in the stream are drawn together.
      const bool is_close = call_.keys - ends[row] < kAtOnce;
      const int64_t later_rows = is_close ? rows - 1 - row : 0;
      draw(first, lesser(later_rows * call_.keys + ends[row], kMostDrawn));
    }
    return kept_ + (first - drawn_begin_);
  }

 private:
  // Products cover a staircase around the rows' ends. Each step has some columns, and all rows from one on.
  struct Step {
    int64_t row, column, columns;
  };

  static DX_INLINE Panel<Scalar> part(Panel<Scalar> panel, int64_t row, int64_t column) {
    return {panel[row] + column, panel.pitch};
  }

  // The elements that one vector of Philox blocks serves.
  static constexpr int64_t kAtOnce = 8 * VectorWord::kBlocks;
  static constexpr int64_t kMostDrawn = 2 * kMostBlockKeys;

  DX_INTERLEAVED __attribute__((noinline)) void draw(int64_t first, int64_t count) {
    drawn_begin_ = first / kAtOnce * kAtOnce;
    drawn_end_ = round_up(first + count, kAtOnce);
    alignas(64) uint32_t words[sizeof kept_ / sizeof(float) / 2];
    const Key key = head_->key;
    uint32_t* to = words;
    for (uint64_t block = drawn_begin_ / 8, end = drawn_end_ / 8; block < end;) {
      if (block + kNoiseBlocks <= end && block >> 32 == (block + kNoiseBlocks - 1) >> 32) {
        philox_group<kNoiseBlocks>(key, block, to);
        block += kNoiseBlocks, to += 4 * kNoiseBlocks;
      } else {
        philox_group<VectorWord::kBlocks>(key, block, to);
        block += VectorWord::kBlocks, to += 4 * VectorWord::kBlocks;
      }
    }
    words_to_noise<Distribution::bernoulli>(words, call_.threshold, drawn_end_ - drawn_begin_, kept_);
  }

  const AttentionCall& call_;
  const Head* head_;
  Step steps_[kTileRows];
  int64_t step_count_, reaches_[kTileRows];  // where the staircase ends in each row
  int64_t drawn_begin_, drawn_end_;          // the part of the dropout mask that is in `kept_`
  alignas(64) float kept_[kMostDrawn + 2 * kAtOnce] = {};
};

}  // namespace dx::DX_ISA
