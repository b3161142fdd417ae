// The masked gather-reduce. For each batch of edges: stage the keep bits and weights, then sum the
// batch's rows in registers, one tile of columns at a time.
#pragma once

#include "rows.h"
#include "stage.h"

namespace dm {
namespace {

// How often a message's weight changes along its columns.
enum class Weighting { kByEdge, kByVector, kByLane };

// One task's pass over one panel.
template <class T>
class GatherPass {
 public:
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Ints = Vec<IntOf<T>>;

  GatherPass(const DmGatherReduce& op, int64_t first_column, Cursor start, Cursor stop,
             Partial<T> closing, Partial<T> open)
      : op_(op),
        m_(op.messages),
        panel_(m_, first_column),
        batch_(m_.csr, panel_, start, stop),
        stage_(m_, panel_),
        output_(op),
        shared_row_(start.slot > m_.csr.ptr[start.row] ? start.row : -1),
        closing_(closing),
        open_(open),
        stride_(ceil_div(panel_.heads, kLanes<Real>) * kLanes<Real>) {}

  void run() {
    const bool attention = op_.reduce == DM_SOFTMAX;
    const bool by_head = attention || m_.weight_heads > 1 || op_.winner;
    if (by_head) map_heads();
    while (batch_.advance()) {
      stage_.prepare(batch_);
      if (attention) {
        find_attention_weights();
      } else if (by_head) {
        find_head_weights();
      }
      if (op_.winner) {
        reduce_tiles<Weighting::kByLane, true, kTileVectors / 2>();
      } else if (!by_head) {
        reduce_tiles<Weighting::kByEdge, false, kTileVectors>();
      } else if (panel_.heads == 1 || m_.head_width % kLanes<Real> == 0) {
        reduce_tiles<Weighting::kByVector, false, kTileVectors>();
      } else {
        reduce_tiles<Weighting::kByLane, false, kTileVectors>();
      }
    }
  }

 private:
  // Where run r leaves its result, or null if that is the row's output.
  DM_INLINE const Partial<T>* destination(int r) const {
    if (batch_.open && r == batch_.run_count - 1) return &open_;
    return batch_.runs[r].row == shared_row_ ? &closing_ : nullptr;
  }

  void map_heads() {
    for (int c = 0, head = 0; c < ceil_div(panel_.columns, kLanes<Real>) * kLanes<Real>; ++c) {
      if (head + 1 < panel_.heads && c == panel_.head_start(head + 1)) ++head;
      const int v = c / kLanes<Real>, lane = c % kLanes<Real>;
      if (lane == 0) vector_head_[v] = head;
      lane_head_[v][lane] = head - vector_head_[v];
    }
  }

  void find_head_weights() {
    const Real sign = op_.reduce == DM_MIN ? -1 : 1;
    const Real* weights = static_cast<const Real*>(m_.edge_weight);
    for (int e = 0; e < batch_.edges; ++e) {
      const Real common = sign * stage_.weight[e];
      Real* to = head_weight_ + e * stride_;
      if (m_.weight_heads > 1) {
        const Real* from =
            weights + m_.csr.position[batch_.slot + e] * m_.heads + panel_.first_head;
        for (int h = 0; h < panel_.heads; ++h) to[h] = common * from[h];
      } else {
        for (int h = 0; h < stride_; h += kLanes<Real>) store(to + h, splat(common));
      }
    }
  }

  // The online softmax, one run at a time. It rescales the sum that a resumed row carries, and
  // normalises the weights of a row that ends here, so what remains is a plain weighted sum.
  void find_attention_weights() {
    const Scores<Real> scores(m_, op_.softmax);
    const int32_t* index = m_.csr.index + batch_.slot;
    const int64_t stop = min<int64_t>(2 * batch_.edges, m_.csr.slots - batch_.slot);
    for (int e = batch_.edges; e < stop; ++e) {  // for the next batch
      __builtin_prefetch(static_cast<const Real*>(op_.softmax.score_src) + index[e] * m_.heads);
    }
    for (int h = 0; h < panel_.heads; h += kLanes<Real>) {
      const int64_t head = panel_.first_head + h;
      const auto weight = [&](int e) { return head_weight_ + e * stride_ + h; };
      for (int e = 0; e < batch_.edges; ++e) store(weight(e), scores.of_source(index[e], head));

      for (int r = 0; r < batch_.run_count; ++r) {
        const Run run = batch_.runs[r];
        const bool resumed = r == 0 && batch_.resumed;
        const V old_peak = resumed ? load(open_.peak + head) : splat(-Real(INFINITY));
        const V of_target = scores.of_target(op_.softmax.score_dst, run.row, head);
        V peak = old_peak;
        for (int e = run.begin; e < run.end; ++e) {
          const V score = scores.activate(load(weight(e)) + of_target);
          store(weight(e), score);
          peak = max(peak, score);
        }
        V carry = resumed ? scores.exp_below(old_peak, peak) : V{};
        V total = {};
        for (int e = run.begin; e < run.end; ++e) {
          const V share = scores.exp_below(load(weight(e)), peak);
          store(weight(e), share * stage_.weight[e]);
          total += share;
        }
        if (resumed) total += carry * load(open_.total + head);
        if (const Partial<T>* to = destination(r)) {
          store(to->peak + head, peak);
          store(to->total + head, total);
        } else {
          output_.write_statistics(run.row, head, peak, total);
          const V inverse = scores.inverse(total);
          for (int e = run.begin; e < run.end; ++e) store(weight(e), load(weight(e)) * inverse);
          carry *= inverse;
        }
        for (int lane = 0; resumed && lane < min(kLanes<Real>, panel_.heads - h); ++lane) {
          Real* value = open_.value + panel_.first;
          const int end = panel_.head_start(h + lane + 1);
          for (int c = panel_.head_start(h + lane); c < end; ++c) value[c] *= carry[lane];
        }
      }
    }
  }

  // Covers the panel from `column` on with tiles of kVectors, and the rest with a narrower one.
  template <Weighting kWeighting, bool kExtremum, int kVectors>
  DM_INLINE void reduce_tiles(int column = 0) {
    for (; panel_.columns - column > (kVectors - 1) * kLanes<Real>;
         column += kVectors * kLanes<Real>) {
      reduce_tile<kWeighting, kExtremum, kVectors>(column);
    }
    if constexpr (kVectors > 1) reduce_tiles<kWeighting, kExtremum, kVectors - 1>(column);
  }

  template <Weighting kWeighting, bool kExtremum, int kVectors>
  __attribute__((noinline)) void reduce_tile(int column) {
    constexpr int kStep = kLanes<Real>;
    constexpr int kFullTile = (kExtremum ? kTileVectors / 2 : kTileVectors) * kStep;
    const int64_t out_column = panel_.first + column;
    const auto* const keep = stage_.keep + column / kWordColumns;
    const int first_bit = kFullTile % kWordColumns ? column % kWordColumns : 0;

    for (int r = 0; r < batch_.run_count; ++r) {
      const Run run = batch_.runs[r];
      V sum[kVectors];
      Ints winner[kVectors];
      const bool resumed = r == 0 && batch_.resumed;
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[v] = kExtremum && resumed ? load(open_.value + out_column + v * kStep) : V{};
        winner[v] = kExtremum && resumed ? load(open_.winner + out_column + v * kStep) : Ints{} - 1;
      }

      for (int e = run.begin; e < run.end; ++e) {
        const T* ahead = stage_.row[e + kPrefetchEdges] + column;
        DM_UNROLL
        for (int c = 0; c < kVectors * kStep; c += kCacheLine / sizeof(T)) {
          __builtin_prefetch(ahead + c);
        }
        const T* from = stage_.row[e] + column;
        DM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int c = v * kStep;
          const V message = load(from + c) * weight<kWeighting>(e, column / kStep + v);
          const uint32_t bits = keep[c / kWordColumns][e] >> first_bit;
          if constexpr (kExtremum) {
            keep_larger(sum[v], winner[v], select(bits, c % kWordColumns, message, V{}),
                        splat(IntOf<T>(m_.csr.position[batch_.slot + e])));
          } else {
            sum[v] = select(bits, c % kWordColumns, sum[v] + message, sum[v]);
          }
        }
      }

      if (!kExtremum && resumed) {  // added last, so that a long row's rounding errors stay small
        DM_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[v] += load(open_.value + out_column + v * kStep);
      }
      const Partial<T>* to = destination(r);
      DM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t c = out_column + v * kStep;
        if (to) store(to->value + c, sum[v]);
        if (kExtremum && to) store(to->winner + c, winner[v]);
        if (kExtremum && !to) output_.write_winner(run.row, c, winner[v]);
      }
      if (!to) output_.write(run.row, out_column, sum);
    }
  }

  template <Weighting kWeighting>
  DM_INLINE V weight(int edge, int vector) const {
    if constexpr (kWeighting == Weighting::kByEdge) return splat(stage_.weight[edge]);
    const Real* heads = head_weight_ + edge * stride_ + vector_head_[vector];
    return kWeighting == Weighting::kByVector ? splat(*heads) : look_up(heads, lane_head_[vector]);
  }

  static constexpr int kPanelVectors = kPanelColumns / kLanes<Real>;
  static constexpr int kHeadWeights =
      kBatchElements + kDrawEdges * kPanelColumns + kBatchEdges * kLanes<Real>;

  const DmGatherReduce& op_;
  const DmMessages& m_;
  const Panel panel_;
  Batch batch_;
  Stage<T> stage_;
  const Output<T> output_;
  const int32_t shared_row_;  // the row that an earlier task began, or -1
  const Partial<T> closing_, open_;

  const int stride_;                // the panel's heads, in whole vectors
  int vector_head_[kPanelVectors];  // the head of each vector's first lane
  Ints lane_head_[kPanelVectors];   // each lane's head, counted from that one
  Real head_weight_[kHeadWeights];  // [edges, stride_]
};

template <class T>
const char* gather_reduce(const DmGatherReduce& op, const DmCpu& cpu) {
  const DmCsr& csr = op.messages.csr;
  const int64_t width = op.messages.heads * op.messages.head_width;
  const Tasks tasks(csr, width);
  const Partials<T> partials(op, tasks.count);
  if (!partials.allocated()) return kOutOfMemory;

  parallel_for(cpu, tasks.count, [&](int64_t task) {
    const Cursor start = tasks.start(task), stop = tasks.start(task + 1);
    for (int64_t column = 0; column < width; column += kPanelColumns) {
      GatherPass<T>(op, column, start, stop, partials.closing(task), partials.open(task)).run();
    }
  });

  const Output<T> output(op);
  parallel_for(cpu, tasks.count, [&](int64_t task) {
    const Cursor start = tasks.start(task);
    const int32_t row = start.row;
    if (start.slot > csr.ptr[row] && tasks.start(task + 1).row > row) {
      output.merge(row, partials, tasks.first_of(row), task);
    }
  });
  return nullptr;
}

}  // namespace
}  // namespace dm
