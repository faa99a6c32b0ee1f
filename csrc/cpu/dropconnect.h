// DropConnect with a mask for each row. A tile of the weight stays in the cache while rows of x pass it, and
// backward draws each mask once for all three gradients.
#pragma once

#include "dropconnect_row.h"
#include "parallel.h"

namespace dx::DX_ISA {

template <class T>
class DropConnect {
 public:
  DropConnect(const Connections& call, int threads)
      : call_(call),
        threads_(threads),
        pitch_(PanelMemory<S>::pitch_for(call.in + 1)),
        tile_(lesser(call.out, greater(kTileBytes / (pitch_ * int64_t(sizeof(S))), kLeastTile))) {}

  void forward(void* out) const {
    const int64_t workers = workers_for(call_.rows, greater(call_.rows, call_.out));
    const PanelMemory<S> memory(workers * (tile_ + 1), pitch_);
    each_worker(workers, [&](int64_t worker) {
      const Panel<S> x = memory.panel.from(worker * (tile_ + 1)), weights = x.from(1);
      Range rows{0, call_.rows}, outputs{0, call_.out};
      (call_.rows > call_.out ? rows : outputs).narrow(worker, workers);
      for (int64_t first = outputs.begin; first < outputs.end; first += tile_) {
        const int64_t count = lesser(tile_, outputs.end - first);
        pack_weights(weights, first, count);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          pack_x(x, row);
          forward_row(call_, {row * call_.out + first, count}, x[0], weights, static_cast<S*>(out));
        }
      }
    });
  }

  // Workers share out the outputs, so each owns its rows of the weight's gradient. Each sums its own part of
  // x's gradient for a batch of rows, and those parts are added in a fixed order.
  template <bool ForX, bool ForWeight>
  void backward(const ConnectionGradients& gradients) const {
    const int64_t batch = ForX ? lesser(call_.rows, kBatchTiles * greater(tile_, kLeastTile)) : call_.rows;
    const int64_t workers = workers_for(batch, call_.out), share = 1 + 2 * tile_ + (ForX ? batch : 0);
    const PanelMemory<S> memory(workers * share, pitch_), grad_memory(workers, PanelMemory<S>::pitch_for(tile_ + 1));
    const auto x_sums_of = [&](int64_t worker) { return memory.panel.from(worker * share + 1 + 2 * tile_); };

    for (int64_t start = 0; start < call_.rows; start += batch) {
      const int64_t rows = lesser(batch, call_.rows - start);
      each_worker(workers, [&](int64_t worker) {
        const Panel<S> x = memory.panel.from(worker * share), weights = x.from(1);
        const Panel<S> weight_sums = weights.from(tile_), x_sums = x_sums_of(worker);
        Range outputs{0, call_.out};
        outputs.narrow(worker, workers);
        if (ForX) x_sums.clear(rows);
        for (int64_t first = outputs.begin; first < outputs.end; first += tile_) {
          const int64_t count = lesser(tile_, outputs.end - first);
          if (ForX) pack_weights(weights, first, count);
          if (ForWeight) weight_sums.clear(count);
          for (int64_t row = 0; row < rows; ++row) {
            if (ForWeight) pack_x(x, start + row);
            const Pairs pairs{(start + row) * call_.out + first, count};
            grad_memory.panel.pack(worker, static_cast<const T*>(gradients.grad_out) + pairs.first, count, 0);
            backward_row<ForX, ForWeight>(call_, pairs, grad_memory.panel[worker], x[0], weights,
                                          x_sums[ForX ? row : 0], weight_sums);
          }
          for (int64_t i = 0; ForWeight && i < count; ++i) {
            deliver(gradients.weight.data, first + i, call_.in, weight_sums[i], start > 0);
            deliver(gradients.bias.data, first + i, 1, weight_sums[i] + call_.in, start > 0);
          }
        }
      });
      if (!ForX) continue;
      parallel_for(rows, workers, threads_, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t worker = 0; worker < workers; ++worker) {
            deliver(gradients.x.data, start + row, call_.in, x_sums_of(worker)[row], worker > 0);
          }
        }
      });
    }
  }

 private:
  using S = typename MathFor<T>::Scalar;

  // A tile of the weight, its gradient and a batch of x's gradient together fit a 512 KiB L2 cache.
  static constexpr int64_t kTileBytes = 64 << 10, kBatchTiles = 4;
  static constexpr int64_t kLeastTile = 8;  // outputs that repay packing a row of x
  static constexpr int64_t kBlocksPerThread = 2048;

  struct Range {
    int64_t begin, end;

    void narrow(int64_t share, int64_t shares) { *this = {end * share / shares, end * (share + 1) / shares}; }
  };

  int64_t workers_for(int64_t rows, int64_t most) const {
    const int64_t worthwhile = rows * call_.out * call_.row_blocks() / kBlocksPerThread;
    return greater(int64_t(1), lesser(lesser(worthwhile, most), int64_t(threads_)));
  }

  template <class Body>
  void each_worker(int64_t workers, const Body& body) const {
    parallel_for(workers, workers, threads_, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) body(worker);
    });
  }

  void pack_x(Panel<S> x, int64_t row) const {
    x.pack(0, static_cast<const T*>(call_.x) + row * call_.in, call_.in, 1);
  }

  void pack_weights(Panel<S> weights, int64_t first, int64_t count) const {
    for (int64_t o = first; o < first + count; ++o) {
      const S bias = call_.bias ? load_part(static_cast<const T*>(call_.bias) + o, 1)[0] : 0;
      weights.pack(o - first, static_cast<const T*>(call_.weight) + o * call_.in, call_.in, bias);
    }
  }

  // Writes sums to a row of a result, or adds them to it.
  static DX_INLINE void deliver(void* result, int64_t row, int64_t width, const S* sums, bool add) {
    S* to = static_cast<S*>(result) + row * width;
    for (int64_t i = 0; i < width; ++i) to[i] = add ? to[i] + sums[i] : sums[i];
  }

  const Connections& call_;
  const int threads_;
  const int64_t pitch_, tile_;
};

inline void dropconnect(const Connections& call, Partials out, int threads) {
  with_dtype<Half, BFloat16>(call.dtype,
                             [&](auto element) { DropConnect<decltype(element)>(call, threads).forward(out.data); });
}

inline void dropconnect_backward(const Connections& call, const ConnectionGradients& gradients, int threads) {
  with_dtype<Half, BFloat16>(call.dtype, [&](auto element) {
    const DropConnect<decltype(element)> kernel(call, threads);
    if (!gradients.x.data) kernel.template backward<false, true>(gradients);
    else if (!gradients.weight.data) kernel.template backward<true, false>(gradients);
    else kernel.template backward<true, true>(gradients);
  });
}

}  // namespace dx::DX_ISA
