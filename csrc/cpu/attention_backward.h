// Attention's backward pass. A block of keys meets the queries a tile at a time, computes the weights and draws their
// mask again, and sums the gradients of its own keys and values.
//
// The gradients of the queries and of a learned mask are sums over several blocks, which may be on different threads.
// A block adds its share only after the block before it has, so the order of every sum is fixed.
#pragma once

#include <sched.h>

#include "attention_tile.h"

namespace dx::DX_ISA {

// A unit is one head of k and v, with the query heads that share it. The sizes do not depend on the number of threads.
struct BackwardPlan {
  const AttentionCall& call;
  int64_t block_keys, units, blocks;
  // For each unit and block of keys, how many tiles of queries it has finished, counted from the last.
  int64_t* progress;

  BackwardPlan(const AttentionCall& call, int64_t scalar_size) : call(call), units(call.heads / call.group) {
    const int64_t key_bytes = (3 * call.width + 2 * call.value_width) * scalar_size;
    // Each block reads all queries again, so blocks are large unless there would be too few to share among threads.
    const int64_t sixteenth = round_up(ceil_div(call.keys * units, 16), kBlockKeysStep);
    const int64_t most_keys = lesser(keys_within(1280 << 10, key_bytes), greater(sixteenth, 2 * kBlockKeysStep));
    block_keys = block_size(call.keys, most_keys, kBlockKeysStep);
    blocks = ceil_div(call.keys, block_keys);
  }

  // The last unit before this one that adds to the same part of the mask's gradient, or -1.
  int64_t earlier_with_same_mask(int64_t unit) const {
    int64_t step = 1, wrapped = 0;
    for (int dim = call.batch_rank - 1; dim >= 0; --dim) {
      const int64_t size = call.batch_sizes[dim] / (dim == call.batch_rank - 1 ? call.group : 1);
      if (!call.batch_strides[dim][call.grad_mask]) {
        if (unit / step % size) return unit - step + wrapped;
        wrapped += (size - 1) * step;
      }
      step *= size;
    }
    return -1;
  }
};

inline void wait_until(const int64_t* progress, int64_t tiles) {
  while (__atomic_load_n(progress, __ATOMIC_ACQUIRE) < tiles) sched_yield();
}

template <class Scalar>
class Backward {
 public:
  Backward(const BackwardPlan& plan, PanelCutter<Scalar>& cut) : plan_(plan), call_(plan.call), tile_(plan.call) {
    const int64_t rows = lesser(kTileRows, call_.queries), keys = lesser(plan.block_keys, call_.keys);
    const int64_t width = call_.width, value_width = call_.value_width;
    keys_ = cut(keys, width), key_columns_ = cut(round_up(width, kWidth), keys);
    value_columns_ = cut(round_up(value_width, kWidth), keys), strip_ = cut(kWidth, greater(width, value_width));
    grad_keys_ = cut(keys, width), grad_values_ = cut(keys, value_width);
    queries_ = cut(rows, width), grad_queries_ = cut(rows, width);
    outs_ = cut(rows, value_width), grad_outs_ = cut(rows, value_width);
    weights_ = cut(rows, keys), grad_scores_ = cut(rows, keys);
  }

  // `low_halves` has a row for each query of the unit. See `RunningSum`.
  void run_block(int64_t unit, int64_t block, Panel<uint16_t> low_halves) {
    const Head first_head(call_, unit * call_.group);
    const int64_t key = block * plan_.block_keys, keys = lesser(plan_.block_keys, call_.keys - key);
    const int64_t earlier_unit = wants(A::grad_mask) ? plan_.earlier_with_same_mask(unit) : -1;
    int64_t* progress = plan_.progress + unit * plan_.blocks + block;
    grad_keys_.clear(keys), grad_values_.clear(keys);

    // From the last queries to the first, since in a causal call only the last are seen by every block.
    bool is_read = false;
    const int64_t tiles = ceil_div(call_.queries, kTileRows);
    for (int64_t done = 0; done < tiles; __atomic_store_n(progress, ++done, __ATOMIC_RELEASE)) {
      const int64_t query = (tiles - 1 - done) * kTileRows, rows = lesser(kTileRows, call_.queries - query);
      const int64_t all_keys = call_.causal ? lesser(call_.keys, query + rows) : call_.keys;
      if (key >= all_keys) break;
      for (int64_t member = 0; member < call_.group; ++member) {
        const Head head(call_, unit * call_.group + member);
        tile_.place(head, query, rows, key, keys);
        if (tile_.columns && !is_read) {
          read_columns(head[A::k], key, keys, call_.width, key_columns_, strip_);
          read_rows(head[A::k], key, keys, call_.width, keys_, Scalar(call_.scale));
          read_columns(head[A::v], key, keys, call_.value_width, value_columns_, strip_);
          is_read = true;
        }
        if (tile_.columns) run_tile(head);
        if (wants(A::grad_mask)) {
          if (earlier_unit >= 0) wait_until(progress - (unit - earlier_unit) * plan_.blocks, done + 1);
          add_to_grad_mask(head[A::grad_mask]);
        }
        if (wants(A::grad_query)) {
          tile_.sum_over_keys(grad_scores_, keys_, grad_queries_, call_.width, false);
          if (block) wait_until(progress - 1, done + 1);
          const RunningSum<Scalar> sum = {head[A::grad_query], low_halves.from(member * call_.queries)};
          sum.add(grad_queries_, query, rows, call_.width, block == 0, key + keys >= all_keys);
        }
      }
    }
    if (wants(A::grad_k)) write_rows(grad_keys_, keys, call_.width, first_head[A::grad_k], key);
    if (wants(A::grad_v)) write_rows(grad_values_, keys, call_.value_width, first_head[A::grad_v], key);
  }

 private:
  using A = AttentionCall;
  using M = MathFor<Scalar>;
  using Vector = typename M::Float;
  static constexpr int kWidth = M::kWidth;

  DX_INLINE bool wants(A::Operand gradient) const { return call_.first_head[gradient].data; }

  // Leaves the gradient of the scores in `grad_scores_`.
  void run_tile(const Head& head) {
    read_queries(head);
    tile_.score(queries_, key_columns_, weights_);
    tile_.multiply_to_tile(grad_outs_, value_columns_, grad_scores_, call_.value_width);
    through_softmax();
    if (wants(A::grad_v)) tile_.sum_over_queries(weights_, grad_outs_, grad_values_, call_.value_width);
    if (wants(A::grad_k)) tile_.sum_over_queries(grad_scores_, queries_, grad_keys_, call_.width);
  }

  // Dropout's gain and softmax's division are applied to grad_out, which is cheaper than applying them to the weights.
  __attribute__((noinline)) void read_queries(const Head& head) {
    const int64_t first = tile_.first_query, rows = tile_.rows, width = call_.value_width;
    read_rows(head[A::query], first, rows, call_.width, queries_, Scalar(call_.scale));
    read_rows(head[A::exact_out], first, rows, width, outs_);
    read_rows(head[A::grad_out], first, rows, width, grad_outs_);
    for (int64_t row = 0; row < rows; ++row) {
      highest_[row] = load_as<Scalar>(head[A::stats].at(first + row, 0));
      const Scalar reciprocal = load_as<Scalar>(head[A::stats].at(first + row, 1));
      const Scalar factor = reciprocal * Scalar(call_.gain);
      Vector products{};
      for (int64_t i = 0; i < width; i += kWidth) {
        const Vector grad_out = load(grad_outs_[row] + i);
        products += grad_out * load(outs_[row] + i);
        store(grad_outs_[row] + i, grad_out * factor);
      }
      means_[row] = sum_of_lanes<Scalar>(products) * reciprocal;
    }
  }

  // From scores to weights after dropout, and from the gradient of those to that of the scores.
  __attribute__((noinline)) void through_softmax() {
    for (int64_t row = 0; row < tile_.rows; ++row) {
      const float* kept = tile_.kept(row);
      Scalar *weights = weights_[row], *grads = grad_scores_[row], top = highest_[row], mean = means_[row];
#pragma GCC unroll 2
      for (int64_t i = 0, end = tile_.ends[row]; i < end; i += kWidth) {
        const Vector weight = weight_of(load(weights + i) - top), z = M::from_floats(kept + i);
        store(grads + i, weight * (load(grads + i) * z - mean));
        store(weights + i, weight * z);
      }
      tile_.clear_beyond(row, weights), tile_.clear_beyond(row, grads);
    }
  }

  void add_to_grad_mask(const Matrix& grad_mask) const {
    for (int64_t row = 0; row < tile_.rows; ++row) {
      Scalar* __restrict sums = reinterpret_cast<Scalar*>(grad_mask.at(tile_.first_query + row, tile_.first_key));
      const Scalar* __restrict grads = grad_scores_[row];
      for (int64_t i = 0, end = tile_.ends[row]; i < end; ++i) sums[i] += grads[i];
    }
  }

  const BackwardPlan& plan_;
  const AttentionCall& call_;
  Tile<Scalar> tile_;
  Panel<Scalar> keys_, key_columns_, value_columns_, strip_, grad_keys_, grad_values_;
  Panel<Scalar> queries_, grad_queries_, outs_, grad_outs_, weights_, grad_scores_;
  // For each row: its highest score, and the weighted mean of its weights' gradients, which is grad_out . out.
  Scalar highest_[kTileRows], means_[kTileRows];
};

template <class Scalar>
void attention_backward_as(const AttentionCall& call, int threads) {
  BackwardPlan plan(call, sizeof(Scalar));
  const PanelMemory<int64_t> progress(1, round_up(plan.units * plan.blocks, 8));
  progress.panel.clear(1);
  plan.progress = progress.panel.data;

  // A thread takes whole units while there are enough for all. The units that are left over go out a block at a time.
  const int64_t shared = plan.units % threads, whole = plan.units - shared;
  const int64_t items = whole + shared * plan.blocks, own_slots = whole ? threads : 0;
  const Matrix& grad_query = call.first_head[call.grad_query];
  const bool is_split = grad_query.data && plan.blocks > 1 && grad_query.column_stride == sizeof(uint16_t);
  const int64_t pitch = is_split ? call.width : 0;
  const PanelMemory<uint16_t> low_halves(own_slots + shared, round_up(call.group * call.queries * pitch + 1, 32));

  share_out<Backward<Scalar>, Scalar>(plan, items, threads, [&](auto& worker, int64_t thread, int64_t item) {
    if (item < whole) {
      // With a learned mask, units wait for earlier ones, and so have to be taken in order.
      const int64_t unit = call.first_head[call.grad_mask].data ? item : spread(item, whole, threads);
      const Panel<uint16_t> own = {low_halves.panel[thread], pitch};
      for (int64_t block = 0; block < plan.blocks; ++block) worker.run_block(unit, block, own);
    } else {
      const int64_t left_over = (item - whole) % shared;
      worker.run_block(whole + left_over, (item - whole) / shared, {low_halves.panel[own_slots + left_over], pitch});
    }
  });
}

inline void attention_backward(const AttentionCall& call, int threads) {
  if (call.first_head[call.query].dtype == Dtype::float64) attention_backward_as<double>(call, threads);
  else attention_backward_as<float>(call, threads);
}

}  // namespace dx::DX_ISA
