// The masked gather-reduce. For each batch of edges: stage their masks and weights, then sum the
// batch's rows in registers, one tile of columns at a time.
#pragma once

#include "head_weights.h"
#include "narrow.h"
#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

// One task's pass over one panel.
template <class T>
class GatherPass {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Ints = Vec<IntOf<T>>;

  GatherPass(const DmGatherReduce& op, int64_t first_column, Cursor start, Cursor stop,
             Partial<T> closing, Partial<T> open)
      : panel(op.messages, first_column),
        batch(op.messages.csr, panel, start, stop),
        stage(op.messages, panel),
        op_(op),
        m_(op.messages),
        sink_(op, batch, start, closing, open) {}

  void run() {
    const bool selects = op_.winner || m_.mask.winner;
    if (op_.reduce == DM_SOFTMAX || m_.weight_heads > 1 || selects) return run_by_head();
    m_.mask.drops ? run_by_edge<true>() : run_by_edge<false>();
  }

  // Sums the staged batch.
  __attribute__((noinline)) void sum_by_head(const HeadWeights<T>& weights) {
    if (panel.heads == 1 || m_.head_width % kStep == 0) return reduce_tiles(ByVector{weights});
    reduce_tiles(ByLane<Takes::kKept>{weights});
  }

  const Panel panel;
  Batch batch;
  Stage<T> stage;

 private:
  static constexpr int kStep = kLanes<Real>;
  static constexpr int kTileVectors = 8;  // of sums that stay in registers

  // Which elements reach the result: a sum's, or the one that is a maximum's.
  enum class Takes { kAll, kKept, kKeptWinners, kLargest };

  // The kinds of sum. Each gives the weights of an edge's vector number v. With kByBlock, each
  // block of a row is one chain of additions wherever batches end, so the rows' order is free.
  template <bool kMasked>
  struct ByEdge {
    static constexpr Takes kTakes = kMasked ? Takes::kKept : Takes::kAll;
    static constexpr bool kByBlock = true;
    // AVX-512 has the registers for a whole panel, and a row that is fetched at once comes sooner.
    static constexpr int kMostVectors = kTileVectors * (DM_VECTOR_BYTES == 64 ? 2 : 1);
    DM_INLINE V operator()(int64_t e, int) const { return splat(stage.weight[e]); }
    const Stage<T>& stage;
  };
  struct ByVector {
    static constexpr Takes kTakes = Takes::kKept;
    static constexpr bool kByBlock = false;
    static constexpr int kMostVectors = kTileVectors;
    DM_INLINE V operator()(int64_t e, int v) const { return weights.of_vector(e, v); }
    const HeadWeights<T>& weights;
  };
  template <Takes kWhich>
  struct ByLane {
    static constexpr Takes kTakes = kWhich;
    static constexpr bool kByBlock = false;
    static constexpr int kMostVectors = kTileVectors / 2;
    DM_INLINE V operator()(int64_t e, int v) const { return weights.of_lanes(e, v); }
    const HeadWeights<T>& weights;
  };

  template <bool kMasked>
  void run_by_edge() {
    if (m_.heads * m_.head_width * sizeof(Real) <= kNarrowBytes) return run_narrow<kMasked>();
    while (batch.advance()) {
      if (m_.csr.order) sink_.output.prefetch_runs(batch, panel);
      stage.prepare(batch);
      reduce_tiles(ByEdge<kMasked>{stage});
    }
  }

  void run_by_head() {
    HeadWeights<T> weights(m_, panel, batch, stage);
    while (batch.advance()) {
      stage.prepare(batch);
      if (op_.reduce == DM_SOFTMAX) {
        weights.find_attention(op_.softmax, sink_);
      } else {
        weights.find_given(op_.reduce == DM_MIN ? -1 : 1);
      }
      if (op_.winner) {
        reduce_tiles(ByLane<Takes::kLargest>{weights});
      } else if (m_.mask.winner) {
        reduce_tiles(ByLane<Takes::kKeptWinners>{weights});
      } else {
        sum_by_head(weights);
      }
    }
  }

  template <bool kMasked, int kBytes = kFewestBytes<T>>
  void run_narrow() {
    if constexpr (kBytes < kNarrowBytes) {
      constexpr int kNext = kBytes + min(kBytes, DM_VECTOR_BYTES);
      if (panel.columns * sizeof(Real) > kBytes) return run_narrow<kMasked, kNext>();
    }
    const NarrowSum<T, kBytes, kMasked> sum(m_, batch, stage, sink_);
    while (batch.advance()) sum.run();
  }

  // Covers the panel from `column` on with tiles of kVectors, and the rest with a narrower one.
  template <class Kind, int kVectors = Kind::kMostVectors>
  DM_INLINE void reduce_tiles(Kind kind, int column = 0) {
    for (; panel.columns - column > (kVectors - 1) * kStep; column += kVectors * kStep) {
      reduce_tile<Kind, kVectors>(kind, column);
    }
    if constexpr (kVectors > 1) reduce_tiles<Kind, min(kVectors - 1, kTileVectors)>(kind, column);
  }

  template <class Kind, int kVectors>
  __attribute__((noinline)) void reduce_tile(Kind weight, int column) {
    constexpr bool kExtremum = Kind::kTakes == Takes::kLargest;
    const T* const* const later = stage.row + stage.ahead;
    const int64_t out_column = panel.first + column;
    const int tile_columns = min(panel.columns - column, kVectors * kStep);
    const int last_column = last_touched<T>(tile_columns);
    typename Stage<T>::Columns columns[kVectors];
    DM_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = stage.columns(column + v * kStep);

    for (int r = 0; r < batch.run_count; ++r) {
      const Run run = batch.runs[r];
      V sum[kVectors];
      Ints winner[kVectors];
      const bool resumed =
          r == 0 && (Kind::kByBlock ? batch.resumed_in_block : kExtremum && batch.resumed);
      const Real* so_far = Kind::kByBlock ? block_ + column : sink_.open.value + out_column;
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[v] = resumed ? load(so_far + v * kStep) : V{};
        winner[v] =
            kExtremum && resumed ? load(sink_.open.winner + out_column + v * kStep) : Ints{} - 1;
      }

      for (int64_t e = run.begin; e < run.end; ++e) {
        const T* ahead = opaque(later[e] + column);
        prefetch<(kVectors - 1) * kStep + 1>(ahead);
        prefetch(ahead + last_column);
        const T* from = opaque(stage.row[e] + column);
        DM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int c = v * kStep;
          const V x = v < kVectors - 1 ? load(from + c) : load_last(from + c, last_column - c);
          const V w = weight(e, column / kStep + v);
          const Ints kept = stage.kept(e, columns[v]);
          if constexpr (kExtremum) {
            const Ints position = splat(IntOf<T>(m_.csr.position[batch.slot + e]));
            keep_larger(sum[v], winner[v], kept ? x * w : V{}, position);
          } else if constexpr (Kind::kTakes == Takes::kKeptWinners) {
            sum[v] = add_kept(kept & stage.won(e, column + c), sum[v], x, w);
          } else {
            sum[v] = Kind::kTakes == Takes::kKept ? add_kept(kept, sum[v], x, w) : sum[v] + x * w;
          }
        }
      }

      if constexpr (kExtremum) {
        sink_.write_run(r, out_column, sum, winner);
      } else if (!Kind::kByBlock) {
        sink_.write_run(r, out_column, sum);
      } else if (r == batch.run_count - 1 && batch.in_block) {
        DM_UNROLL
        for (int v = 0; v < kVectors; ++v) store(block_ + column + v * kStep, sum[v]);
      } else {
        sink_.write_sum(r, out_column, sum, batch.after_block);
      }
    }
  }

  const DmGatherReduce& op_;
  const DmMessages& m_;
  const Sink<T> sink_;
  // The sum so far of a block that a batch ended in.
  alignas(kCacheLine) Real block_[kPanelColumns];
};

template <class T>
const char* gather_reduce(const DmGatherReduce& op, const DmCpu& cpu) {
  return reduce_rows<T>(op, cpu, [&](auto... place) { GatherPass<T>(op, place...).run(); });
}

}  // namespace
}  // namespace dm
